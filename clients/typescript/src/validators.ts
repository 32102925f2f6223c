// Checks a task's arguments with a validator of any library that follows Standard Schema.

interface Issue {
  readonly message: string;
  readonly path?: readonly (PropertyKey | { readonly key: PropertyKey })[] | undefined;
}

type Verdict<Output> =
  { readonly value: Output; readonly issues?: undefined } | { readonly issues: readonly Issue[] };

/** A schema of Zod, Valibot, ArkType, or any other library that follows Standard Schema. */
export interface Validator<Input = unknown, Output = Input> {
  readonly "~standard": {
    readonly validate: (value: unknown) => Verdict<Output> | Promise<Verdict<Output>>;
    readonly types?: { readonly input: Input; readonly output: Output } | undefined;
  };
}

const MOST_ISSUES = 10;

/** Returns what the validator makes of a task's arguments, or throws a `TypeError` that lists what is wrong. */
export async function validate<Output>(
  validator: Validator<unknown, Output>,
  task: string,
  args: unknown,
): Promise<Output> {
  const verdict = await validator["~standard"].validate(args);
  if (!verdict.issues) return verdict.value;
  const faults = verdict.issues.slice(0, MOST_ISSUES).map(({ message, path = [] }) => {
    const place = path.map((step) => String(typeof step === "object" ? step.key : step));
    return `${["args", ...place].join(".")}: ${message}`;
  });
  throw new TypeError(`the arguments, as JSON, do not fit task \`${task}\`: ${faults.join("; ")}`, {
    cause: verdict.issues,
  });
}
