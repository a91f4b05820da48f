// The page as a whole: which conversation is open, and the answers on their way.

import { complete, modelNames } from "./client.js";
import { announce, find, setText } from "./dom.js";
import { Settings } from "./settings.js";
import { Sidebar } from "./sidebar.js";
import { Store, thread } from "./store.js";
import { Transcript } from "./transcript.js";

const DRAW_INTERVAL = 80; // milliseconds; painting every frame would take much of a core from the model
const SAVE_INTERVAL = 1000;

class Page {
  #store = new Store();
  #settings = new Settings();
  #sidebar = new Sidebar(this.#store);
  #transcript = new Transcript({
    regenerate: (message) => this.#regenerate(message),
    choose: (message) => this.#choose(message),
  });
  #prompt = find("#prompt");
  #running = new Map(); // {answer, controller} by conversation id
  #steps = []; // the thread on screen
  #chosen; // the id of a message in it
  #model;
  #drawing = false;
  #drawnAt = 0;

  start() {
    this.#store.addEventListener("change", () => this.#show());
    addEventListener("hashchange", () => this.#open());
    addEventListener("pagehide", () => this.#saveRunning());
    document.addEventListener("visibilitychange", () => this.#saveRunning());
    addEventListener("beforeunload", (event) => this.#store.unsaved && event.preventDefault());
    addEventListener("keydown", ({ key }) => key === "Escape" && !find("dialog[open], :popover-open") && this.#stop());
    find("#models").addEventListener("change", ({ target }) => this.#use(target.value));
    find("#stop").addEventListener("click", () => this.#stop());
    find("#composer").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#send();
    });
    this.#prompt.addEventListener("input", () => this.#fitPrompt());
    this.#prompt.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || touchScreen()) return;
      event.preventDefault();
      this.#send();
    });
    this.#open();
    this.#connect();
  }

  get #conversation() {
    return location.hash.slice(1);
  }

  /** Learn the models' names, asking for the API key until the server takes it or the user gives up. */
  async #connect() {
    try {
      const names = await modelNames(this.#settings.key);
      const choice = find("#models");
      choice.replaceChildren(...names.toSorted().map((name) => new Option(name, name)));
      choice.hidden = names.length < 2;
      this.#use(names.includes(this.#model) ? this.#model : names[0]);
    } catch (error) {
      setText(find("#model"), error.status === 401 ? "API key needed" : "Not connected");
      if (error.status === 401 && (await this.#settings.askForKey())) this.#connect();
    }
  }

  #use(model) {
    this.#model = model;
    find("#models").value = model;
    setText(find("#model"), model?.split("/").at(-1) ?? "No chat model");
    find("#model").title = model ?? "";
  }

  #open() {
    this.#show();
    this.#transcript.follow();
    this.#focusPrompt();
  }

  #show() {
    for (const { answer, controller } of this.#running.values()) if (!this.#store.has(answer)) controller.abort();
    const conversations = this.#store.conversations();
    const messages = conversations.get(this.#conversation);
    this.#steps = messages ? thread(messages, this.#chosen) : [];
    this.#chosen = this.#steps.at(-1)?.message.id;
    const live = this.#running.get(this.#conversation)?.answer;
    this.#sidebar.show(conversations, this.#conversation);
    this.#transcript.show(this.#steps, live);
    find("#send").hidden = live !== undefined;
    find("#stop").hidden = live === undefined;
  }

  #choose(message) {
    this.#chosen = message.id;
    this.#show();
    this.#transcript.focusVersions(message);
  }

  #send() {
    const content = this.#prompt.value;
    if (!content.trim() || this.#running.has(this.#conversation)) return;
    const earlier = this.#steps.map((step) => step.message);
    const question = this.#store.add(earlier.at(-1), { role: "user", content });
    if (!earlier.length) history.pushState(null, "", `#${question.conversation}`);
    this.#prompt.value = "";
    this.#fitPrompt();
    this.#answer([...earlier, question]);
  }

  #regenerate(message) {
    const messages = this.#steps.map((step) => step.message);
    const earlier = messages.slice(0, messages.indexOf(message));
    if (earlier.length) this.#answer(earlier);
  }

  async #answer(messages) {
    const empty = { role: "assistant", content: "", reasoning: "", guesses: [], model: this.#model, finish: null };
    const answer = this.#store.add(messages.at(-1), empty);
    const controller = new AbortController();
    this.#running.set(answer.conversation, { answer, controller });
    this.#chosen = answer.id;
    this.#open();
    announce("Answering");
    const saving = setInterval(() => this.#store.save(answer), SAVE_INTERVAL);
    try {
      const request = { model: this.#model ?? "canter", ...this.#settings.request(messages) };
      const progress = () => this.#draw();
      await complete(request, answer, { key: this.#settings.key, signal: controller.signal, progress });
    } catch (error) {
      if (controller.signal.aborted) answer.finish ??= "cancelled";
      else Object.assign(answer, { finish: "error", error: error.message });
    }
    clearInterval(saving);
    this.#running.delete(answer.conversation);
    this.#store.save(answer);
    announce(answer.error ?? "The answer has ended");
    this.#connect(); // the server may have been started again, with another model or key
  }

  #draw() {
    if (this.#drawing) return;
    this.#drawing = true;
    const draw = () => {
      this.#drawing = false;
      this.#drawnAt = performance.now();
      for (const { answer } of this.#running.values()) this.#transcript.grow(answer);
    };
    setTimeout(() => requestAnimationFrame(draw), this.#drawnAt + DRAW_INTERVAL - performance.now());
  }

  #stop() {
    this.#running.get(this.#conversation)?.controller.abort();
    this.#focusPrompt();
  }

  #saveRunning() {
    for (const { answer } of this.#running.values()) this.#store.save(answer);
  }

  #fitPrompt() {
    this.#prompt.style.height = "auto";
    this.#prompt.style.height = `${this.#prompt.scrollHeight}px`;
  }

  #focusPrompt() {
    if (!touchScreen()) this.#prompt.focus(); // there it would raise the keyboard over the answer
  }
}

function touchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

new Page().start();
