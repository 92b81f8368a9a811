// Talking to the server. Addresses are relative, so each carries the token in the page's path.
import { useEffect, useState } from "./ui.js";

const sleepers = new Set();

export async function request(path, query = {}, options = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null);
  const response = await fetch(`api/${path}?${new URLSearchParams(given)}`, options).catch(() => {
    throw new Error("Studio's server is not answering. Is `jianmu studio` still running?");
  });
  if (response.status === 304) return null;
  const isJson = response.headers.get("content-type") === "application/json";
  if (!response.ok) throw new Error(isJson ? (await response.json()).error : await response.text());
  return { data: await response.json(), tag: response.headers.get("etag") };
}

export async function act(action) {
  const { data } = await request("act", {}, { method: "POST", body: JSON.stringify(action) });
  for (const wake of sleepers) wake();
  return data;
}

function sleep(milliseconds) {
  return new Promise((resolve) => {
    const wake = () => {
      sleepers.delete(wake);
      resolve();
    };
    sleepers.add(wake);
    setTimeout(wake, milliseconds);
  });
}

// Calls `step` again and again, never two at once, until the returned function is called.
// A slow answer lengthens the pause, so that a huge team cannot keep the server busy.
export function repeat(step, interval) {
  const stopping = new AbortController();
  (async () => {
    for (let first = true; !stopping.signal.aborted; first = false) {
      const started = performance.now();
      if (first || !document.hidden) await step(stopping.signal);
      await sleep(Math.max(interval, Math.min(2 * (performance.now() - started), 2000)));
    }
  })();
  return () => stopping.abort();
}

// The latest answer to a request, which changes only when the answer does.
export function usePolled(path, query, interval) {
  const [state, setState] = useState({});
  useEffect(() => {
    let tag = null;
    return repeat(async (signal) => {
      try {
        const headers = tag ? { "If-None-Match": tag } : {};
        const answer = await request(path, query, { signal, headers });
        if (answer && !signal.aborted) {
          tag = answer.tag;
          setState({ data: answer.data });
        }
      } catch (error) {
        tag = null;
        if (!signal.aborted) setState(({ data }) => ({ data, error: error.message }));
      }
    }, interval);
  }, [path, JSON.stringify(query)]);
  return state;
}
