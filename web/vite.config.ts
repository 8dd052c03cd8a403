import { defineConfig } from "vite";

export default defineConfig({
  // Relative, so that the dashboard works under a proxy's sub-path.
  base: "./",
  build: {
    outDir: "../monitor_server/static",
    emptyOutDir: true,
    chunkSizeWarningLimit: 2000,
    license: { fileName: "licenses.md" },
  },
});
