// ESLint's configuration. Paths are relative to the repository's root, where scripts/lint-others runs ESLint.
import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import globals from "globals";
import typescript from "typescript-eslint";

export default defineConfig(
  { ignores: ["**/target/", "**/dist/"] },
  js.configs.recommended,
  { files: ["{bench,clients,examples,tests}/**"], languageOptions: { globals: globals.node } },
  { files: ["crates/**", "tests/dashboard/**"], languageOptions: { globals: globals.browser } },
  { files: ["{clients,examples}/**/*.{ts,cts}"], extends: [typescript.configs.recommended] },
  {
    files: ["clients/typescript/src/**"],
    extends: [typescript.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
  },
  {
    files: ["clients/typescript/src/**"],
    ignores: ["clients/typescript/src/node/**"],
    rules: { "no-restricted-imports": ["error", { patterns: ["node:*", "**/node/*"] }] },
  },
);
