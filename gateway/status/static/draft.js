// The message that is being written: its text and its image.

import {$, bytes, setText} from "./dom.js";

const MAX_IMAGE_MIB = 64;

let imageUrl = null;

// Empties the box.
export function take() {
  const draft = {text: $("prompt").value.trim(), image: imageUrl && {url: imageUrl, detail: $("detail").value}};
  $("prompt").value = "";
  setImage(null);
  return draft;
}

// It goes before whatever was typed since.
export function putBack({text, image}) {
  $("prompt").value = [text, $("prompt").value].filter(Boolean).join("\n");
  if (image && !imageUrl) setImage(image.url);
}

function setImage(url) {
  imageUrl = url;
  if (url) $("preview").src = url;
  $("attachment").hidden = !url;
  setText("ask-error", "");
}

async function attach(file) {
  if (!file) return;
  const problem = await problemWith(file);
  if (problem) return setText("ask-error", problem);
  const reader = new FileReader();
  reader.onload = () => setImage(reader.result);
  reader.onerror = () => setText("ask-error", `${file.name} cannot be read; choose another file.`);
  reader.readAsDataURL(file);
}

async function problemWith(file) {
  if ($("attach").hidden) return "This model takes no images.";
  if (file.size > MAX_IMAGE_MIB * 2 ** 20) {
    return `${file.name} has ${bytes(file.size)}; choose an image of at most ${MAX_IMAGE_MIB} MiB.`;
  }
  return await isImage(file) ? null : `${file.name} is not a picture that can be read. Choose a JPEG, PNG or WebP file.`;
}

// It goes by the bytes, since a file's name can be wrong.
async function isImage(file) {
  try {
    // The server reads TIFF, which most browsers cannot decode.
    if (/^(II[*+]\0|MM\0[*+])/.test(await file.slice(0, 4).text())) return true;
    (await createImageBitmap(file)).close();
    return true;
  } catch {
    return false;
  }
}

$("prompt").onpaste = ({clipboardData}) => {
  // Office programs put a picture of the copied text beside the text.
  if (!clipboardData.getData("text")) attach(clipboardData.files[0]);
};
$("attach").onclick = () => $("file").click();
$("file").onchange = () => {
  attach($("file").files[0]);
  $("file").value = "";
};
$("detach").onclick = () => setImage(null);

// By default the browser opens a dropped file, in place of the page.
document.ondragover = document.ondrop = event => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type === "drop") attach(event.dataTransfer.files[0]);
};
