// A message's content is text or a list of parts. The page handles it as { text, pictures }.

const LONGEST_SIDE = 1024;

export function partsOf(content) {
  if (!Array.isArray(content)) return { text: typeof content === "string" ? content : content ? JSON.stringify(content) : "", pictures: [] };
  // A picture at any other address would tell that host who is reading.
  const isPicture = (part) => String(part?.image_url?.url).startsWith("data:image/");
  const texts = content.filter((part) => !isPicture(part)).map((part) => part?.text ?? `[${part?.type}]`);
  return { text: texts.join("\n"), pictures: content.filter(isPicture).map((part) => part.image_url.url) };
}

export function contentOf({ text, pictures }) {
  if (!pictures.length) return text;
  return [...pictures.map((url) => ({ type: "image_url", image_url: { url } })), ...(text ? [{ type: "text", text }] : [])];
}

// A photo is drawn anew at a size that a model can use, which also drops the place where it was taken.
export async function pictureOf(file) {
  const image = await createImageBitmap(file).catch(() => Promise.reject(new Error(`“${file.name}” is not a picture that this browser can read.`)));
  const scale = Math.min(1, LONGEST_SIDE / Math.max(image.width, image.height));
  const [width, height] = [image.width, image.height].map((side) => Math.ceil(side * scale));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const drawing = Object.assign(canvas.getContext("2d"), { fillStyle: "white" });
  drawing.fillRect(0, 0, width, height);
  drawing.drawImage(image, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.9);
}
