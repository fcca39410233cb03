// The models that a person can chat with, and the one that is chosen for the open conversation.

import { call } from "./api.js";
import { byId, element } from "./dom.js";

const USUAL_SAMPLING = { temperature: 0.6, top_p: 0.9 };
const LAST_CHOICE = "sessionstore-model";
let models = [];

const chosen = () => models.find(({ id }) => id === byId("model").value) ?? models[0];

export const takesPictures = () => Boolean(chosen()?.takes_pictures);

// The fields that a request for the chosen model has.
export const modelFields = () => ({ model: chosen()?.id, ...USUAL_SAMPLING, ...chosen()?.sampling_defaults });

// On a phone, the name of a model's owner would fill the box.
function labelOf(id) {
  const withoutOwner = (name) => name.split("/").pop();
  return models.filter((other) => withoutOwner(other.id) === withoutOwner(id)).length > 1 ? id : withoutOwner(id);
}

export async function listModels() {
  models = (await call("GET", "v1/models")).data.filter(({ embeds }) => !embeds);
  byId("model").replaceChildren(...models.map(({ id }) => element("option", { value: id }, labelOf(id))));
  byId("model").hidden = models.length < 2;
  showModel();
}

// A conversation has its own. A new one gets the one that was last chosen here.
export function showModel(name) {
  const wanted = [name, sessionStorage.getItem(LAST_CHOICE)].find((each) => models.some(({ id }) => id === each));
  byId("model").value = wanted ?? models[0]?.id;
  byId("attach").ariaLabel = byId("attach").title = takesPictures() ? "Attach a document or a picture" : "Attach a document";
}

export function chooseModel() {
  sessionStorage.setItem(LAST_CHOICE, byId("model").value);
  showModel(byId("model").value);
}
