// Light or dark: the system's choice, until the reader makes one.

const prefersDark = matchMedia("(prefers-color-scheme: dark)");

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  byId("theme").textContent = isDark ? "Light" : "Dark";
  dispatchEvent(new Event("themechange"));
}

const toggleTheme = () => setTheme(document.documentElement.dataset.theme !== "dark");

setTheme(prefersDark.matches);
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
byId("theme").addEventListener("click", toggleTheme);
