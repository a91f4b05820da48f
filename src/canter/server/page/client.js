// The server's OpenAI routes. Addresses are relative, so the page also works under a proxy's path.

export class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Those that can chat, with any that are loaded first. */
export async function modelNames(key) {
  const response = await call("v1/models", key);
  const models = (await response.json()).data.filter(({ task }) => task === "generate");
  const loaded = ({ status }) => status.value === "loaded";
  return [...models.filter(loaded), ...models.filter((model) => !loaded(model))].map(({ id }) => id);
}

/** Stream a chat completion into the assistant message `answer`, calling `progress` whenever it has grown. */
export async function complete(request, answer, { key, signal, progress }) {
  const streaming = { stream: true, stream_options: { include_usage: true }, show_guesses: true };
  const body = JSON.stringify({ ...request, ...streaming });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) break;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) absorb(JSON.parse(line.slice("data: ".length)), answer);
    }
    progress();
  }
  if (!answer.finish) await lost("The connection closed before the answer was complete.");
}

function absorb({ error, choices, usage, timings }, answer) {
  if (error) throw new ServerError(error.message);
  if (usage) answer.timings = { ...timings, tokens: usage.completion_tokens };
  if (!choices.length) return;
  const { delta, pieces, finish_reason } = choices[0];
  let end = answer.content.length;
  for (const [text, guessed] of pieces ?? []) {
    const [start, last] = [end, answer.guesses.at(-1)];
    end += text.length;
    if (!guessed || !text) continue;
    if (last?.[1] === start) last[1] = end;
    else answer.guesses.push([start, end]);
  }
  answer.content += delta.content ?? "";
  answer.reasoning += delta.reasoning_content ?? "";
  answer.finish ??= finish_reason ?? null;
}

async function call(path, key, options = {}) {
  if (/[^ -~]/.test(key)) throw new ServerError("An API key can hold only ASCII characters.", 401);
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => null);
  options.signal?.throwIfAborted();
  if (!response) await lost("The server cannot be reached. Is canter serve still running?");
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ServerError(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

// Leaving the page cuts its connections too. That is no fault of the server's, and then this timer never fires.
async function lost(message) {
  await new Promise((resolve) => setTimeout(resolve, 200));
  throw new ServerError(message);
}
