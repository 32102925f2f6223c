import { stringify } from "../json.js";
import { checkNames } from "../options.js";
import { readReply } from "../replies.js";
import { CLIENT_OPTIONS, type ClientOptions, Server, path } from "../server.js";

/** What all of a client's calls share. */
export class Calls {
  /** @internal */
  readonly server: Server;

  constructor(options: ClientOptions | string = {}) {
    if (typeof options !== "string") checkNames(options, CLIENT_OPTIONS);
    this.server = new Server(typeof options === "string" ? { url: options } : options);
  }

  /** Calls any route of the HTTP API, such as `/api/vitals`, and returns its JSON as it is. */
  async request<Reply = unknown>(method: string, route: string, body?: unknown): Promise<Reply> {
    if (!route.startsWith("/")) throw new TypeError(`"${route}" is not a route; begin it with /api/`);
    const text = body === undefined ? undefined : stringify("body", body);
    return this.server.call(method, route, text, { once: method !== "GET" });
  }

  /** @internal */
  protected async call<Reply>(method: string, route: string[], body?: object | string): Promise<Reply> {
    return readReply(await this.server.call(method, path(...route), body));
  }

  /** @internal Makes a call that must not be carried out twice. */
  protected async callOnce<Reply>(method: string, route: string[], body?: object): Promise<Reply> {
    return readReply(await this.server.call(method, path(...route), body, { once: true }));
  }
}
