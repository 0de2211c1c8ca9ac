// Text from files and from the server enters the page only through textContent.
const TOKEN_KEY = "drpipe-token";
const getElement = (id) => document.getElementById(id);
let photographs = []; // of the current patient: { file, eye }
let controller = new AbortController(); // of the latest request

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function cloneTemplate(id) {
  return getElement(id).content.firstElementChild.cloneNode(true);
}

function createVerdict(heading, text, className = "") {
  const verdict = cloneTemplate("verdict-template");
  verdict.className += ` ${className}`;
  verdict.querySelector("h2").textContent = heading;
  verdict.querySelector("p").textContent = text;
  return verdict;
}

function createPatientVerdict(patient, result) {
  const sentences = [patient.reason];
  if (result.patients.length > 1) {
    sentences.push(`Files: ${patient.images.replaceAll(";", ", ")}.`);
  } else if (patient.action === "photograph again") {
    const hasUngraded = result.images.some((image) => image.status !== "graded");
    sentences.push(hasUngraded ? "Remove what was not graded, and add a retake." : "Add it under Same patient.");
  }
  const heading = patient.action[0].toUpperCase() + patient.action.slice(1);
  return createVerdict(heading, sentences.join(" "), patient.action.replace(" ", "-"));
}

function createPicture(source, label) {
  const picture = source
    ? createElement("img", { src: source, alt: label })
    : createElement("span", { className: "placeholder", textContent: "No preview" });
  return createElement("div", {}, picture, createElement("small", { textContent: label }));
}

// `image` is the photograph's row in the response; undefined while there is none.
function createFigure(photograph, image, gradeNames = {}) {
  const figure = cloneTemplate("photograph-template");
  const pictures = [createPicture(image?.thumbnail, "Photograph")];
  const findings = [];
  for (const [column, names] of Object.entries(gradeNames)) {
    if (image[column] === null) continue;
    const prefix = column.slice(0, -"grade".length);
    const label = prefix && `${prefix.slice(0, -1)}: `;
    findings.push(label + names[image[column]]);
    pictures.push(createPicture(image[`${prefix}heat_map`], `${label}Heat map`));
  }
  if (image?.reason) findings.push(`Not graded (${image.reason})`);
  if (image?.flags) figure.querySelector("span").textContent = `(${image.flags.replaceAll(";", ", ")})`;
  figure.querySelector("strong").textContent = findings.join(". ");
  figure.querySelector("small").textContent = photograph.file.name;
  figure.querySelector(".pictures").append(...pictures);

  const select = figure.querySelector("select");
  select.ariaLabel = `Eye of ${photograph.file.name}`;
  select.value = photograph.eye || image?.eye || "";
  select.onchange = () => {
    photograph.eye = select.value;
    gradePhotographs();
  };
  figure.querySelector("button").onclick = () => {
    photographs = photographs.filter((other) => other !== photograph);
    gradePhotographs();
  };
  return figure;
}

function renderPage(messages, result) {
  const hasToken = Boolean(sessionStorage.getItem(TOKEN_KEY));
  getElement("login").hidden = hasToken;
  getElement("drop-zones").hidden = !hasToken;
  getElement("same-patient").hidden = getElement("controls").hidden = !photographs.length;
  getElement("retry").hidden = true;
  getElement("model").textContent = result ? `Graded by ${result.model}.` : "";
  getElement("results").replaceChildren(...messages);
  getElement("photographs").replaceChildren(
    ...photographs.map((photograph, index) => createFigure(photograph, result?.images[index], result?.grade_names)),
  );
}

function renderResult(result) {
  const warnings = [...result.warnings];
  if (result.patients.length > 1) warnings.push("The DICOM tags do not name the same patient in every file.");
  const messages = [
    ...warnings.map((text) => createElement("p", { className: "warning", textContent: text })),
    ...result.patients.map((patient) => createPatientVerdict(patient, result)),
  ];
  renderPage(messages, result);
}

async function postPhotographs(token, signal) {
  const body = new FormData();
  for (const { file, eye } of photographs) {
    body.append("images", file);
    body.append("eyes", eye);
  }
  body.append("patient", "current");
  body.append("explain", "true");
  const headers = { Authorization: `Bearer ${token}` };
  const response = await fetch("v1/grade", { method: "POST", headers, body, signal }).catch(() => {
    throw new Error("The service did not answer, or a file could not be read.");
  });
  if (response.ok) return response.json();
  if (response.status === 401) sessionStorage.removeItem(TOKEN_KEY);
  const error = await response.json().catch(() => ({}));
  throw new Error(error.detail ?? `The service answered with HTTP ${response.status}.`);
}

// Aborts the previous request, so that its result is never shown beside other photographs.
async function gradePhotographs() {
  controller.abort();
  const { signal } = (controller = new AbortController());
  const token = sessionStorage.getItem(TOKEN_KEY);
  if (!token || !photographs.length) return renderPage([]);
  renderPage([createVerdict("Grading…", "This takes a moment.")]);
  try {
    const result = await postPhotographs(token, signal);
    if (!signal.aborted) renderResult(result);
  } catch (error) {
    if (signal.aborted) return;
    renderPage([createVerdict("No result", error.message)]);
    getElement("retry").hidden = false;
  }
}

function addFiles(files, isNewPatient) {
  if (!files.length) return;
  // One file added twice must not count as both eyes.
  const getKey = (file) => `${file.size}/${file.lastModified}/${file.name}`;
  if (isNewPatient) photographs = [];
  const keys = new Set(photographs.map(({ file }) => getKey(file)));
  photographs.push(...[...files].filter((file) => !keys.has(getKey(file))).map((file) => ({ file, eye: "" })));
  gradePhotographs();
}

for (const zone of document.querySelectorAll(".drop-zone")) {
  const isNewPatient = zone.id === "new-patient";
  const input = zone.querySelector("input");
  input.onchange = () => {
    addFiles(input.files, isNewPatient);
    input.value = "";
  };
  zone.ondragover = () => zone.classList.add("dragging");
  zone.ondragleave = () => zone.classList.remove("dragging");
  zone.ondrop = (event) => {
    zone.classList.remove("dragging");
    addFiles(event.dataTransfer.files, isNewPatient);
  };
}
// Otherwise the browser navigates to the dropped file.
window.ondragover = window.ondrop = (event) => event.preventDefault();

getElement("retry").onclick = gradePhotographs;
getElement("clear").onclick = () => {
  photographs = [];
  gradePhotographs();
};
getElement("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem(TOKEN_KEY, getElement("token").value.trim());
  event.target.reset();
  gradePhotographs();
};

function readTokenFromUrl() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.setItem(TOKEN_KEY, token);
    history.replaceState(null, "", location.pathname);
  }
  gradePhotographs();
}
window.onhashchange = readTokenFromUrl;
readTokenFromUrl();
