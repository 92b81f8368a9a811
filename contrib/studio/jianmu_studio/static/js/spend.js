// Spend against budget. `used` and `limits` are tokens, tool calls and cost, in that order.
import { cost, html, number } from "./ui.js";

const KINDS = [
  ["Tokens", number],
  ["Tool calls", number],
  ["Cost", cost],
];

const shareOf = (used, limit) => (limit > 0 ? Math.min((used ?? 0) / limit, 1) : 1);

// An agent's spend includes its descendants', so only those with no parent are added up.
export function totalSpend(agents) {
  const roots = agents.filter((agent) => agent.parent == null);
  return KINDS.map((_, kind) => {
    const known = roots.map((agent) => agent.used[kind]).filter((used) => used != null);
    return known.length ? known.reduce((sum, used) => sum + used) : null;
  });
}

// The used share of whichever limit is nearest, or null with no budget.
export function fullestShare({ used, limits }) {
  const shares = (limits ?? []).flatMap((limit, kind) => (limit == null ? [] : shareOf(used[kind], limit)));
  return shares.length ? Math.max(...shares) : null;
}

export function Spend({ used, limits }) {
  const meters = KINDS.map(([label, format], kind) => {
    const limit = limits?.[kind];
    if (limit == null && !used[kind]) return null;
    const share = limit == null ? null : shareOf(used[kind], limit);
    const tone = share >= 1 ? "failed" : share >= 0.8 ? "blocked" : "";
    return html`
      <div class="meter" key=${label}>
        <small>${label}</small>
        <span><b>${format(used[kind] ?? 0)}</b>${limit != null && html`<small> / ${format(limit)}</small>`}</span>
        ${share != null && html`<progress class=${tone} aria-label=${label} value=${share} />`}
      </div>
    `;
  });
  return meters.some(Boolean) && html`<div class="spend">${meters}</div>`;
}
