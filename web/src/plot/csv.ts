// A chart's numbers as CSV.

export type Row = (string | number | null | undefined)[];

/** Rows, the headings first. A Blob holds rows that are CSV already. */
export type Sheet = (Row | Blob)[];

const NOT_FINITE: Record<string, string> = { NaN: "nan", Infinity: "inf", "-Infinity": "-inf" };

function field(value: Row[number]): string {
  if (typeof value !== "string") return NOT_FINITE[String(value)] ?? String(value ?? "");
  // A spreadsheet would run text that starts like a formula.
  const text = /^\s*[=+\-@]/.test(value) ? `'${value}` : value;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

export const lineOf = (row: Row) => `${row.map(field).join(",")}\r\n`;

/** With a byte order mark, spreadsheets read the names as UTF-8. Other readers may show it. */
export async function csvOf(sheet: Sheet): Promise<Blob> {
  const parts = sheet.map((part) => (part instanceof Blob ? part : lineOf(part)));
  // A Blob repeats one name in every row.
  const texts = await Promise.all(
    parts.map((part) => (part instanceof Blob ? part.slice(0, 4096).text() : part)),
  );
  const mark = texts.some((text) => /\P{ASCII}/u.test(text)) ? "\ufeff" : "";
  return new Blob([mark, ...parts], { type: "text/csv" });
}
