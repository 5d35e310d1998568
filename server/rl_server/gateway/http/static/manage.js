// The dialog that rolls back, forks, resets and deletes a policy. Its code is fetched when it is first needed.
import { byId, showText } from "./dom.js";
import { callApi } from "./link.js";

const dialog = byId("manager");
let name, onDone, isBusy;

const query = (more) => new URLSearchParams({ policy: name, ...more });

// `done` gets a sentence that says what has changed.
export async function openManager(policyName, policy, done) {
  [name, onDone] = [policyName, done];
  const listed = (await callApi("policies")).find((each) => each.name === name);
  const kept = [...listed.older_versions, `${listed.oldest_recent_version} to ${listed.version}`];
  showText("manager-title", `Manage ${name}`);
  showText("manager-versions", `Versions kept: ${kept.join(", ")}.`);
  showText("manager-error", "");
  for (const form of dialog.querySelectorAll("form")) form.reset();
  byId("lesson").hidden = !policy.lesson;
  byId("demonstrations").checked = false;
  dialog.showModal();
}

export async function deleteFork(forkName) {
  if (!confirm(`Delete the fork ${forkName}?`)) return "";
  return (await callApi(`policies?${new URLSearchParams({ policy: forkName, confirm: forkName })}`, "DELETE")).detail;
}

async function change(question, call) {
  if (isBusy || (question && !confirm(question))) return;
  [isBusy, dialog.ariaBusy] = [true, true];
  try {
    const answer = await call();
    dialog.close();
    onDone(answer.detail ?? `Games now play lesson ${answer.number}.`);
  } catch (error) {
    showText("manager-error", `That failed: ${error.message}`);
  } finally {
    [isBusy, dialog.ariaBusy] = [false, null];
  }
}

function onSubmit(id, handle) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    handle(event.target.querySelector("input").value.trim());
  };
}

function erase(question, path, method) {
  const all = byId("demonstrations").checked;
  const whole = `${question}, with its checkpoints, exports${all ? ", demonstrations" : ""} and stored play?`;
  change(whole, () => callApi(`${path}?${query({ confirm: name, delete_demonstrations: all })}`, method));
}

onSubmit("roll-back", (to) =>
  change(`Replace the weights of ${name} by those of version ${to}?`, () =>
    callApi(`policies/rollback?${query({ to, confirm: name })}`, "POST"),
  ),
);
onSubmit("fork", (newName) => change("", () => callApi(`policies/fork?${query({ name: newName })}`, "POST")));
onSubmit("lesson", (number) => change("", () => callApi(`lesson?${query()}`, "PATCH", { number: Number(number) })));
byId("reset").onclick = () => erase(`Delete all that ${name} has learned`, "policies/reset", "POST");
byId("delete").onclick = () => erase(`Delete the policy ${name}`, "policies", "DELETE");
