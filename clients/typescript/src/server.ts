// Calls a server's HTTP API: finds it, logs in, repeats what is safe to repeat, and types its errors.

import { toBase64 } from "./bodies.js";
import { type Duration, milliseconds, sleep } from "./durations.js";
import { BY_CODE, MillpondError, type Thrown, Unavailable, messageOf } from "./errors.js";
import { parse } from "./json.js";
import { type Fetch, type Transport, overFetch, platform } from "./platform.js";
import type { OpenTelemetry } from "./tracing.js";

export interface Logger {
  info(message: string): void;
  warn(message: string): void;
  error(message: string): void;
}

export interface ClientOptions {
  /** The server's address. By default it is `MILLPOND_URL`, or else `http://localhost:1337`. */
  url?: string | undefined;
  /** The access token, on a server with users. By default it is `MILLPOND_TOKEN`. */
  token?: string | undefined;
  /** On Node, a PEM file of the certificates to trust in place of the system's. By default it is `MILLPOND_CA_CERT`. */
  caCert?: string | undefined;
  /** How long a call keeps trying while the server is away: 10 seconds by default, and a minute at most. */
  retryFor?: Duration | undefined;
  /** Makes the requests, in place of the runtime's own way. A worker does not use it for its leases. */
  fetch?: Fetch | undefined;
  /** Where notices go. By default it is the console. */
  logger?: Logger | undefined;
  /** The module `@opentelemetry/api`. A send then stores the current context, and its task runs in a span under it. */
  opentelemetry?: OpenTelemetry | undefined;
}

export const CLIENT_OPTIONS = ["url", "token", "caCert", "retryFor", "fetch", "logger", "opentelemetry"];

/** Where a server is, and what it takes to be let in. */
export type Login = Pick<ClientOptions, "url" | "token" | "caCert">;

/** What a test's server does in place of the real one. */
export interface StandIn {
  readonly server: Server;
  /** Whether the server is on PostgreSQL, so that what is given a `conn` can go through that. */
  readonly takesConnections: boolean;
  /** How many workers run in this process. With none, no job can end while its caller waits. */
  workers: number;
  /** The jobs that were sent, in order. */
  readonly sent: { queue: string; id: string }[];
}

interface CallOptions {
  /** How many milliseconds the server may take on purpose. */
  wait?: number;
  /** How many milliseconds it may take beyond that. */
  timeout?: number;
  /** Whether a second try would do the same thing twice. It is then made only if the first has certainly not arrived. */
  once?: boolean;
  idempotencyKey?: string;
  retryFor?: number;
  signal?: AbortSignal | undefined;
}

const DEFAULT_URL = "http://localhost:1337";
// The server remembers an `Idempotency-Key` for two minutes. These two limits keep all the tries of one send well
// inside that.
const TIMEOUT = 30_000;
const LONGEST_RETRY_FOR = 60_000;
const FIRST_PAUSE = 20;
const LONGEST_PAUSE = 1000;
/** After one of these, from the system or from the server, the call has certainly not been carried out. */
const NOT_DONE = ["ECONNREFUSED", "ENOTFOUND", "EAI_AGAIN", "overloaded", "too_slow"];
const PAGE = 1000;

const toConsole = (level: keyof Logger) => (message: string) => console[level](`millpond: ${message}`);
const CONSOLE = { info: toConsole("info"), warn: toConsole("warn"), error: toConsole("error") };

/** Returns the path under /api that has these parts, each of which may be any name. */
export function path(...parts: string[]): string {
  // A URL takes "." and ".." for steps along its path, so such a name would lead to another route.
  const bad = parts.findIndex((part) => typeof part !== "string" || /^\.{0,2}$/.test(part));
  if (bad >= 0) throw new TypeError(`${JSON.stringify(parts[bad])} is not a name or an id; give a string`);
  return `/api/${parts.map(encodeURIComponent).join("/")}`;
}

export function query(parameters: Record<string, string | number | undefined>): string {
  const given = Object.entries(parameters).filter(([, value]) => value !== undefined);
  return `?${given.map(([name, value]) => `${name}=${encodeURIComponent(String(value))}`).join("&")}`;
}

/** The way to one server. It reads the environment at its first call, and not on import. */
export class Server {
  /** While a test sets this, every call of the process goes there instead. */
  static standIn: StandIn | undefined;

  readonly logger: Logger;
  readonly opentelemetry: OpenTelemetry | undefined;
  readonly retryFor: number;
  /** What the server has last said of its database. See transactions.ts. */
  databaseId: string | undefined;
  readonly #options: ClientOptions;
  #endpoint: Endpoint | undefined;

  constructor(options: ClientOptions) {
    this.#options = options;
    this.logger = options.logger ?? CONSOLE;
    this.opentelemetry = options.opentelemetry;
    this.retryFor = milliseconds("retryFor", options.retryFor ?? 10_000);
    if (this.retryFor > LONGEST_RETRY_FOR) {
      throw new TypeError(
        "`retryFor` is over a minute, but the server recognises a repeated send only for so long",
      );
    }
  }

  get actual(): Server {
    return Server.standIn?.server ?? this;
  }

  get endpoint(): Endpoint {
    const actual = this.actual;
    return (actual.#endpoint ??= new Endpoint(actual.#options));
  }

  /** Makes a call, and returns its reply's JSON. A `body` that is a string is JSON already. */
  async call<Reply>(
    method: string,
    route: string,
    body?: object | string,
    options?: CallOptions,
  ): Promise<Reply> {
    return parse(await this.callForText(method, route, body, options)) as Reply;
  }

  async callForText(
    method: string,
    route: string,
    body?: object | string,
    options: CallOptions = {},
  ): Promise<string> {
    const { wait = 0, timeout = TIMEOUT, once, idempotencyKey, retryFor = this.retryFor, signal } = options;
    const { endpoint } = this;
    const request = {
      url: endpoint.url + route,
      method,
      headers: idempotencyKey ? { ...endpoint.headers, "idempotency-key": idempotencyKey } : endpoint.headers,
      body: typeof body === "object" ? JSON.stringify(body) : body,
      timeout: wait + timeout,
      waits: wait > 0,
      signal,
    };
    let giveUpAt: number | undefined;
    let mayBeDone = false;
    for (let pause = FIRST_PAUSE; ; pause = Math.min(2 * pause, LONGEST_PAUSE)) {
      signal?.throwIfAborted();
      const reply = await endpoint.transport(request).catch((error: unknown) => ({ error }));
      if ("status" in reply && reply.status === 200) return reply.text;
      signal?.throwIfAborted();
      const { code, message } = "error" in reply ? endpoint.explain(reply.error) : endpoint.readError(reply);
      mayBeDone ||= !NOT_DONE.includes(code);

      const now = performance.now();
      if (now >= (giveUpAt ?? now + retryFor) || (mayBeDone && once)) {
        throw new Unavailable(
          message + (mayBeDone && method !== "GET" ? ". The call may have taken effect" : ""),
        );
      }
      if (giveUpAt === undefined)
        this.logger.warn(`${message}. Trying again for ${Math.ceil(retryFor / 1000)} s`);
      giveUpAt ??= now + retryFor;
      await sleep(Math.min(pause, giveUpAt - now), signal);
    }
  }

  /** Returns the first `most` items under `member` in the pages of a route. */
  async list<Item>(route: string, member: string, most = Infinity, filter = {}): Promise<Item[]> {
    const items: Item[] = [];
    for (let after: string | undefined; items.length < most;) {
      const parameters = query({ ...filter, limit: Math.min(PAGE, most - items.length), after });
      const page = await this.call<Record<string, unknown>>("GET", route + parameters);
      items.push(...(page[member] as Item[]));
      if (page.next === null) break;
      after = page.next as string;
    }
    return items;
  }
}

/** A failure after which a call can be tried again. */
interface Setback {
  code: string;
  message: string;
}

/** A server's URL, taken apart. */
class Endpoint {
  /** The URL without its password, and without a slash at its end. */
  readonly url: string;
  readonly transport: Transport;
  // These two have secrets, which a log of an app or a job must not show.
  readonly #login: Login;
  readonly #headers: Record<string, string> = { "content-type": "application/json" };

  constructor(options: ClientOptions) {
    const variables = typeof process === "undefined" ? {} : process.env;
    const given = (options.url || variables.MILLPOND_URL || DEFAULT_URL).trim();
    const token = (options.token ?? variables.MILLPOND_TOKEN ?? "").trim();
    const caCert = options.caCert ?? variables.MILLPOND_CA_CERT ?? "";
    if (!/^https?:\/\//i.test(given) || !URL.canParse(given)) {
      // A password can stand before an "@", or in a connection string's pairs.
      throw new TypeError(
        `millpond's URL (${given.replace(/.*@|\S*=.*/s, "…")}) has to be that of a server, such as ${DEFAULT_URL}; ` +
          "run `millpond serve`, and give its address",
      );
    }
    const url = new URL(given);
    if (url.username) {
      // A "%" that begins no escape stands for itself.
      const pair = decodeURIComponent(`${url.username}:${url.password}`.replace(/%(?![\da-f]{2})/gi, "%25"));
      this.#headers.authorization = `Basic ${toBase64(new TextEncoder().encode(pair))}`;
    } else if (token) {
      if (/[^!-~]/.test(token))
        throw new TypeError("millpond's token has characters that no token has; copy it again");
      this.#headers.authorization = `Bearer ${token}`;
    }
    this.url = url.origin + url.pathname.replace(/\/+$/, "");
    this.#login = { url: given, token, caCert };
    this.transport = options.fetch ? overFetch(options.fetch) : platform.transport(caCert || undefined);
  }

  get login(): Login {
    return this.#login;
  }

  get headers(): Record<string, string> {
    return this.#headers;
  }

  /** Says why a request got no reply, or throws if no second try would get one. */
  explain(error: unknown): Setback {
    // `fetch` gives the system's error as the cause of its own.
    const cause = (error as Thrown).cause ?? error;
    const code = String((cause as Thrown).code);
    if (/CERT|UNABLE_TO_VERIFY/.test(code)) {
      throw new MillpondError(
        `the certificate of ${this.url} is not trusted (${messageOf(cause)}); name the certificate of its issuer in ` +
          "MILLPOND_CA_CERT",
      );
    }
    if (code === "EPROTO" || code === "ERR_SSL_WRONG_VERSION_NUMBER") {
      throw new MillpondError(`${this.url} does not speak TLS; begin its URL with http://`);
    }
    const advice = "start `millpond serve`, or set MILLPOND_URL to where it runs";
    return { code, message: `cannot reach ${this.url} (${messageOf(cause)}); ${advice}` };
  }

  /** Reads an error reply, and throws it unless a second try may succeed. */
  readError({ status, text }: { status: number; text: string }): Setback {
    let error: Setback;
    try {
      const { code, message } = (JSON.parse(text) as { error: Setback }).error;
      error = { code, message: message.trim() };
    } catch {
      // The reply is not millpond's. A proxy answers like this while the server is away.
      const code = status >= 500 || status === 429 ? "unavailable" : "unknown";
      error = { code, message: `${this.url} answers with status ${status}, but not as millpond does` };
    }
    const Kind = BY_CODE[error.code] ?? MillpondError;
    if (Kind === Unavailable) return error;
    throw new Kind(
      error.message + (error.code === "unauthorized" ? ". Set MILLPOND_TOKEN, or pass `token`" : ""),
    );
  }
}
