// Templates and formats. Preact sets what a template is given as text, never as markup.
import { h } from "preact";
import htm from "../vendor/htm.js";

export * from "../vendor/preact-hooks.js";
export const html = htm.bind(h);

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const decimal = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 4 });
const time = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });

export const number = whole.format;
export const short = compact.format;
export const cost = decimal.format;
export const clock = (seconds) => time.format(seconds * 1000);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function duration(seconds) {
  if (seconds < 1) return `${number(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

export const Dot = ({ tone }) => html`<span class="dot ${tone}" aria-hidden="true" />`;

export const Empty = ({ title, children }) =>
  html`<div class="empty"><strong>${title}</strong><span>${children}</span></div>`;

export const Choice = ({ label, options, value, onChange }) => html`
  <div class="choice" role="group" aria-label=${label}>
    ${options.map(
      ([each, text]) =>
        html`<button aria-pressed=${each === value} onClick=${() => onChange(each)}>${text}</button>`,
    )}
  </div>
`;
