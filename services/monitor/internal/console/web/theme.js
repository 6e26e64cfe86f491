// Dark or light: as the system is, until the user chooses.

const apply = () => (document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "");

export function switchTheme() {
  const dark = (localStorage.getItem("theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light")) === "dark";
  localStorage.setItem("theme", dark ? "light" : "dark");
  apply();
}

apply();
