// Light or dark: the system's choice, until the reader or a link makes one.

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
let chosenTheme;

function applyTheme() {
  const theme = chosenTheme ?? (prefersDark.matches ? "dark" : "light");
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = theme === "dark" ? "Light" : "Dark";
  dispatchEvent(new Event("themechange"));
}

function toggleTheme() {
  chosenTheme = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  applyTheme();
  setAddress(linkedPlace());
}

/** Going back to an address with an earlier theme does not undo the reader's choice. */
function takeThemeFromAddress() {
  const { theme } = linkedPlace();
  const isEarlierChoice = chosenTheme && history.state?.visited;
  if (["light", "dark"].includes(theme) && !isEarlierChoice) chosenTheme = theme;
  applyTheme();
}

prefersDark.addEventListener("change", applyTheme);
byId("theme").addEventListener("click", toggleTheme);
