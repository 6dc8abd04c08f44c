// The form and the tabs. The current request is sent to each model when it first becomes visible.

import { Reply } from "./reply.js";

const getElement = (id) => document.getElementById(id);
const form = document.querySelector("form");
const tabs = [...document.querySelectorAll("[role=tab]")];
const replies = [...document.querySelectorAll("article")].map((element) => new Reply(element, showProblem));
let requestBody = null;

function showProblem(html) {
  getElement("asked").innerHTML = html;
  getElement("asked").hidden = !html;
}

function updateStopButton() {
  const isIdle = !replies.some((reply) => reply.isRunning);
  if (isIdle && document.activeElement === getElement("stop")) getElement("solve").focus(); // a disabled button loses the focus
  getElement("stop").disabled = isIdle;
}

function sendToVisibleModels() {
  for (const reply of replies) {
    if (!reply.element.hidden && reply.requestBody !== requestBody) reply.send(requestBody).finally(updateStopButton);
  }
  updateStopButton();
}

function selectTab(chosen) {
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab === chosen);
    tab.tabIndex = tab === chosen ? 0 : -1;
  }
  getElement("replies").setAttribute("aria-labelledby", chosen.id);
  for (const reply of replies) reply.element.hidden = reply.model !== (chosen.dataset.model ?? reply.model);
  sendToVisibleModels();
}

function stopAllReplies() {
  for (const reply of replies) reply.stop();
  updateStopButton();
}

let image = null; // a promise of the chosen file, as a data: URL

function chooseImage() {
  const [file] = getElement("image").files;
  getElement("picture").hidden = !file;
  if (!file) return void (image = null);
  const reader = new FileReader();
  image = new Promise((resolve) => (reader.onloadend = () => resolve(reader.result ?? "data:")));
  image.then((url) => (getElement("picture").src = url));
  reader.readAsDataURL(file);
}

if (getElement("image")) {
  chooseImage(); // the browser may restore the selected file on reload
  getElement("image").addEventListener("change", chooseImage);
  getElement("no-image").addEventListener("click", () => {
    getElement("image").value = "";
    chooseImage();
  });
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const readNumber = (id) => (getElement(id).value === "" ? null : getElement(id).valueAsNumber);
  requestBody = {
    problem: getElement("problem").value,
    expected: getElement("expected").value,
    image: image && (await image),
    max_tokens: readNumber("max_tokens"),
    temperature: readNumber("temperature"),
  };
  showProblem("");
  for (const reply of replies) reply.clear();
  sendToVisibleModels();
});

getElement("stop").addEventListener("click", stopAllReplies);

document.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") stopAllReplies();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    form.requestSubmit();
  }
});

for (const example of document.querySelectorAll(".examples button")) {
  example.addEventListener("click", () => {
    getElement("problem").value = example.dataset.problem;
    getElement("expected").value = example.dataset.expected;
    getElement("problem").focus();
  });
}

tabs.forEach((tab, index) => {
  tab.addEventListener("click", () => selectTab(tab));
  tab.addEventListener("keydown", (event) => {
    const nextIndex = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 }[event.key];
    if (nextIndex === undefined) return;
    event.preventDefault();
    const next = tabs.at(nextIndex % tabs.length);
    next.focus();
    selectTab(next);
  });
});

selectTab(tabs[0]);
