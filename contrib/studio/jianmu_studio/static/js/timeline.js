// Where the time went: a lane for each box of the graph.
import { Choice, Empty, clock, duration, html, number } from "./ui.js";

const SPANS = [
  [30, "30 s"],
  [300, "5 min"],
  [null, "Longest"],
];
const KINDS = ["model", "tool", "mail", "approval", "error"];

export function Timeline({ timeline: { start, end, lanes }, span, setSpan, selected }) {
  const percent = (seconds) => `${(100 * seconds) / (end - start || 1)}%`;
  const present = new Set(lanes.flatMap((lane) => lane.spans.map((each) => each.kind)));
  const mark = (each) => {
    const what = each.count > 1 ? `${number(each.count)} × ${each.kind}` : each.label;
    const length = each.end > each.start ? `, ${duration(each.end - each.start)}` : "";
    const style = { left: percent(each.start - start), width: percent(each.end - each.start) };
    return html`<i class="mark ${each.kind}" style=${style} title="${what} at ${clock(each.start)}${length}" />`;
  };
  return html`
    <section class="panel timeline" aria-label="Timeline">
      <div class="bar">
        <h2>Timeline</h2>
        <${Choice} label="Time shown" options=${SPANS} value=${span} onChange=${setSpan} />
      </div>
      ${lanes.length
        ? html`
            <div class="scroll" tabindex="0">
              ${lanes.map(
                (lane) => html`
                  <div class="lane ${lane.name === selected?.name ? "chosen" : ""}" key=${lane.id + lane.name}>
                    <span title=${lane.name}>${lane.name}</span>
                    <div class="track">${lane.spans.map(mark)}</div>
                  </div>
                `,
              )}
              <div class="lane axis">
                <span />
                <div><span>${clock(start)}</span><span>+ ${duration(end - start)}</span></div>
              </div>
            </div>
            <div class="key">
              ${KINDS.filter((kind) => present.has(kind)).map(
                (kind) => html`<span><i class="mark ${kind}" />${kind}</span>`,
              )}
            </div>
          `
        : html`<${Empty} title="Nothing yet">Model calls, tool calls and mail appear here.<//>`}
    </section>
  `;
}
