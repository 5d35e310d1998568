// Draws the ratings of a policy's past versions. Its code is fetched once a policy has a league.
import { byId, element, showText, update } from "./dom.js";
import { count, tenths } from "./format.js";
import { callApi } from "./link.js";

const FETCH_EVERY_MS = 10_000;
let [fetchedFor, fetchedAt] = [null, 0];

export async function showLeague(name, isStillShown) {
  if (name === fetchedFor && Date.now() - fetchedAt < FETCH_EVERY_MS) return;
  [fetchedFor, fetchedAt] = [name, Date.now()];
  const league = await callApi(`league?${new URLSearchParams({ policy: name })}`);
  if (!isStillShown()) return;
  const ratings = league.members.map((member) => member.rating);
  const [min, max] = [Math.min(...ratings) - 3, Math.max(...ratings)];
  const percent = (share) => `${Math.round(100 * share)}%`;
  const row = (member) => [
    element("span", {}, `version ${count(member.version)}${member.version === league.best ? " (best)" : ""}`),
    element("progress", { max: max - min, value: member.rating - min, ariaLabel: "Rating" }),
    element("span", {}, `${tenths(member.rating)} ± ${tenths(member.deviation)}`),
    element("small", {}, `the newest scores ${percent(member.newest_score)}; plays ${percent(member.share)} of games`),
  ];
  showText("league-summary", `The newest version is rated ${tenths(league.rating)}, after ${count(league.games)} games.`);
  update(byId("league-members"), league.members.toReversed().flatMap(row));
}
