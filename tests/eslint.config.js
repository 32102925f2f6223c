// ESLint's configuration. Paths are relative to the repository's root, where scripts/lint-others runs ESLint.
import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["**/target/"] },
  js.configs.recommended,
  { files: ["tests/**", "examples/**"], languageOptions: { globals: globals.node } },
  { files: ["crates/**", "tests/dashboard/**"], languageOptions: { globals: globals.browser } },
];
