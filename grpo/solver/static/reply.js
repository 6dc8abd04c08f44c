// One model's reply. Only the server's `html` fields are set as HTML; everything else is set as text.

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    yield* lines.map((line) => JSON.parse(line));
  }
}

function replaceBlocks(container, { keep, blocks }) {
  while (container.childElementCount > keep) container.lastElementChild.remove();
  container.insertAdjacentHTML("beforeend", blocks.map((block) => `<div>${block}</div>`).join(""));
}

const formatNumber = (number) => String(Number(number.toFixed(3)));

export class Reply {
  requestBody = null; // the last request sent to this model
  #controller = null;

  constructor(element, onProblem) {
    this.element = element;
    this.model = element.dataset.model;
    this.onProblem = onProblem;
  }

  get isRunning() {
    return this.#controller !== null;
  }

  // Closing the connection aborts the generation.
  stop() {
    if (!this.isRunning) return;
    this.#controller.abort();
    this.#controller = null;
    this.#setStatus("stopped", "Stopped.");
  }

  clear() {
    this.stop();
    this.#setStatus("idle", "");
    for (const part of this.element.querySelectorAll(".prose, .count, .text, tbody")) part.replaceChildren();
    for (const part of this.element.querySelectorAll("details, .final, .rewards")) part.hidden = true;
  }

  async send(requestBody) {
    this.clear();
    this.requestBody = requestBody;
    const controller = (this.#controller = new AbortController());
    this.#setStatus("waiting", "Waiting for the first token…");
    try {
      const response = await fetch("api/solve", {
        method: "POST",
        headers: { "Content-Type": "application/json" },
        body: JSON.stringify({ ...requestBody, model: this.model, stream: true }),
        signal: controller.signal,
      });
      if (!response.ok) {
        const failure = await response.json().catch(() => ({ error: `Request failed: ${response.statusText}.` }));
        return this.#setStatus("error", failure.error);
      }
      for await (const event of readEvents(response)) {
        if (controller.signal.aborted) return;
        if (event.event === "accepted") this.#handleAccepted(event);
        if (event.event === "text") this.#handleText(event);
        if (event.event === "done") this.#handleDone(event);
        if (event.event === "error") this.#setStatus("error", event.error);
      }
      if (!["done", "error"].includes(this.element.dataset.state)) throw new Error("the stream ended early");
    } catch (error) {
      if (!controller.signal.aborted) this.#setStatus("error", `The connection to the server failed: ${error.message}.`);
    } finally {
      if (this.#controller === controller) this.#controller = null;
    }
  }

  #findElement(selector) {
    return this.element.querySelector(selector);
  }

  #setStatus(state, message) {
    this.element.dataset.state = state;
    const status = this.#findElement(".status");
    if (status.textContent !== message) status.textContent = message; // a screen reader reads out each change
  }

  #handleAccepted(event) {
    this.onProblem(event.problem_html);
    this.#findElement(".prompt").textContent = event.prompt;
    this.#findElement(".raw").hidden = false;
  }

  #renderBlocks(tokens, thinking, solution) {
    replaceBlocks(this.#findElement(".thinking .prose"), thinking);
    replaceBlocks(this.#findElement(".solution"), solution);
    this.#findElement(".thinking").hidden = !this.#findElement(".thinking .prose > div:not(:empty)");
    this.#findElement(".count").textContent = `${tokens} token${tokens === 1 ? "" : "s"}`;
  }

  #handleText({ tokens, html, text }) {
    this.#renderBlocks(tokens, html.thinking, html.solution);
    this.#findElement(".text").append(text);
    this.#setStatus("writing", html.thinking.blocks.length && !html.solution.blocks.length ? "Thinking…" : "Writing…");
  }

  #handleDone({ tokens, html, text, finished, answer, verdict, rewards, reward }) {
    this.#renderBlocks(tokens, { keep: 0, blocks: [html.thinking] }, { keep: 0, blocks: [html.solution] });
    this.#findElement(".text").textContent = text;
    this.#findElement(".answer").innerHTML = answer === null ? "none found" : html.answer;
    this.#findElement(".verdict").textContent = verdict?.status ?? "";
    this.#findElement(".verdict").title = verdict?.reason ?? "";
    this.#findElement(".final").dataset.correct = verdict?.correct ?? "";
    this.#findElement(".final").hidden = false;
    const rows = rewards.map(({ name, weight, score, note }) => [name, formatNumber(weight), note ?? formatNumber(score)]);
    if (rows.length > 1 && reward !== null) rows.push(["total", "", formatNumber(reward)]);
    for (const cells of rows) {
      const row = this.#findElement("table.rewards tbody").insertRow();
      for (const cell of cells) row.insertCell().textContent = cell;
    }
    this.#findElement(".rewards").hidden = !rows.length;
    this.#setStatus("done", finished ? "Finished." : "Truncated at max_tokens.");
  }
}
