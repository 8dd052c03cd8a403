import type { Leaf } from "./api";

// Made once: toLocaleString makes one for each call.
const counts = new Intl.NumberFormat("en-US");
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const datesOfThisYear = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "numeric",
  minute: "2-digit",
});
/** The furthest that a Date reaches. */
const LAST_SECOND = 8.64e12;
const MOST_DIGITS = 16;

export const count = (n: number) => counts.format(n);

export const plural = (n: number, noun: string) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export function number(value: number, digits = 4): string {
  if (Number.isNaN(value)) return "NaN";
  if (!Number.isFinite(value)) return value > 0 ? "inf" : "-inf";
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e7) return String(value);
  if (size >= 1e6 || size < 1e-3) return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
  if (size >= 10 ** digits) return value.toFixed(0); // zeros in place of digits would read as exact
  return String(Number(value.toPrecision(digits)));
}

/** An estimate, to the second digit of its standard error. */
export function estimate(value: number, error: number | null): string {
  if (!error || !Number.isFinite(error) || !Number.isFinite(value)) return number(value);
  const place = Math.floor(Math.log10(error)) - 1;
  const size = Math.max(Math.abs(value), error);
  const digits = Math.min(Math.floor(Math.log10(size)) - place + 1, MOST_DIGITS);
  if (size >= 1e6 || size < 1e-3) return value.toExponential(digits - 1).replace("e+", "e");
  return value.toFixed(Math.max(digits - 1 - Math.floor(Math.log10(size)), 0));
}

export const isWhole = (dtype: string) => /^(u?int|bool)/.test(dtype);

/** With enough digits to tell the two apart. */
export function between(low: number, high: number, dtype?: string): string {
  if (dtype && isWhole(dtype)) return `${exact(low, dtype)} to ${exact(high, dtype)}`;
  let digits = 4;
  while (digits < 17 && number(low, digits) === number(high, digits)) digits++;
  return `${number(low, digits)} to ${number(high, digits)}`;
}

/** The fewest digits that give the stored value back. An integer beyond 2⁵³ arrives rounded. */
export function exact(value: number, dtype: string): string {
  if (!Number.isFinite(value)) return number(value);
  if (isWhole(dtype) && Math.abs(value) > Number.MAX_SAFE_INTEGER) return `≈${number(value, 15)}`;
  if (dtype === "float32" || dtype === "complex64") {
    for (let digits = 1; digits <= 9; digits++) {
      const short = Number(value.toPrecision(digits));
      if (Math.fround(short) === value) return String(short);
    }
  }
  return String(value);
}

export function duration(seconds: number): string {
  const s = Math.max(0, Math.round(seconds));
  if (s < 60) return `${s} s`;
  if (s < 3600) return `${Math.floor(s / 60)} min ${s % 60} s`;
  if (s < 86_400) return `${Math.floor(s / 3600)} h ${Math.floor((s % 3600) / 60)} min`;
  return `${Math.floor(s / 86_400)} d ${Math.floor((s % 86_400) / 3600)} h`;
}

/** Time into a run, as h:mm:ss, m:ss or seconds. */
export function clock(seconds: number, decimals = 0): string {
  if (seconds < 0) return `-${clock(-seconds, decimals)}`;
  const whole = Math.floor(Number(seconds.toFixed(decimals)));
  if (whole < 60) return `${Number(seconds.toFixed(decimals))} s`;
  const two = (n: number) => String(Math.floor(n) % 60).padStart(2, "0");
  const minutes =
    whole < 3600 ? Math.floor(whole / 60) : `${Math.floor(whole / 3600)}:${two(whole / 60)}`;
  return `${minutes}:${two(whole)}${seconds.toFixed(decimals).replace(/^\d+/, "")}`;
}

export function rate(perSecond: number): string {
  if (perSecond >= 100) return `${count(Math.round(perSecond))} it/s`;
  return perSecond >= 1 ? `${perSecond.toFixed(1)} it/s` : `${(1 / perSecond).toFixed(1)} s/it`;
}

export function date(seconds: number): string {
  if (!(Math.abs(seconds) < LAST_SECOND)) return "";
  const day = new Date(seconds * 1000);
  return (day.getFullYear() === new Date().getFullYear() ? datesOfThisYear : dates).format(day);
}

/** As JAX writes it: float32[3,4]. A key's stored data has an axis that the key has not. */
export function leafType({ dtype, original, shape, media }: Leaf & { media?: string }): string {
  if (media) return media;
  if (original?.startsWith("key<")) return `${original}[${shape.slice(0, -1).join(",")}]`;
  return `${original ?? dtype}[${shape.join(",")}]`;
}
