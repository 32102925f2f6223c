// Its paths are from the root of the repository, where the test script runs it.
import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["**/target/"] },
  js.configs.recommended,
  { files: ["tests/**", "examples/**"], languageOptions: { globals: globals.node } },
  { files: ["crates/**", "tests/dashboard/**"], languageOptions: { globals: globals.browser } },
];
