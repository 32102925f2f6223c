// Sends, publishes and acks on the caller's own PostgreSQL connection.
//
// No driver is imported. Each call is one statement, whose one parameter is a JSON array of rows, so that nothing
// depends on how a driver converts values. The statement does nothing unless the connection's database is the server's.

import { BY_CODE, type Thrown, WrongDatabase, messageOf } from "./errors.js";
import { Server } from "./server.js";

/** A `Client` or `PoolClient` of the package `pg`, or anything else that runs a statement in the same way. */
export interface Connection {
  query(text: string, values: string[]): PromiseLike<{ rows: unknown[] }>;
  /** Only a pool has this, and a pool is in no transaction. */
  idleCount?: never;
}

function statement(columns: string, call: string): string {
  return `
    select json_agg(to_json(called) order by m.position)::text as called
    from json_to_recordset($1::text::json) as m(position integer, database text, ${columns}), ${call} called
    where m.database = millpond.database_id()`;
}

const MESSAGE = "body text, body_base64 text, content_type text, headers jsonb";
const BODY = "coalesce(convert_to(m.body, 'UTF8'), decode(m.body_base64, 'base64'))";
const SECOND = "interval '1 second'";

export const SEND = statement(
  `${MESSAGE}, queue text, id text, key text, priority integer, delay float8, deliver_at timestamptz, ttl float8,
    max_attempts integer, lease float8, timeout float8, backoff json, bundle text, after text[], after_any boolean,
    replace boolean, max_delay float8`,
  `millpond.send_returning(m.queue, ${BODY}, content_type => m.content_type, headers => m.headers, id => m.id,
    key => m.key, priority => coalesce(m.priority, 0), delay => m.delay * ${SECOND}, deliver_at => m.deliver_at,
    ttl => m.ttl * ${SECOND}, max_attempts => m.max_attempts, lease => m.lease * ${SECOND},
    timeout => m.timeout * ${SECOND}, backoff_min => (m.backoff ->> 'min')::float8 * ${SECOND},
    backoff_max => (m.backoff ->> 'max')::float8 * ${SECOND}, bundle => m.bundle, after_all => m.after,
    after_any => coalesce(m.after_any, false), replace => coalesce(m.replace, false),
    max_delay => m.max_delay * ${SECOND})`,
);
export const PUBLISH = statement(
  `${MESSAGE}, topic text`,
  `millpond.publish(m.topic, ${BODY}, m.content_type, m.headers)`,
);
export const EXTEND = statement(
  "queue text, receipt text, progress text",
  "millpond.extend(m.queue, m.receipt, late => true, progress => m.progress::jsonb)",
);
export const ACK = statement(
  "queue text, receipt text, result text",
  "millpond.ack(m.queue, m.receipt, late => true, result => m.result::jsonb)",
);

/** PostgreSQL's codes for a schema and a function that do not exist. */
const NOT_INSTALLED = ["3F000", "42883"];
const FIX = "Connect to the database that `millpond serve --postgres` was given, or leave out `conn`";

/** Returns whether a call goes through `conn`. In a test whose server is in memory, none does. */
export function isUsed(conn: Connection | undefined): conn is Connection {
  if (conn === undefined) return false;
  if (typeof conn?.query !== "function")
    throw new TypeError(
      "`conn` has no `query`; give the pg client that your transaction, or your ORM's, is on",
    );
  if ("idleCount" in conn) {
    throw new TypeError("`conn` is a pool, which is in no transaction; give the client from its `connect()`");
  }
  return Server.standIn?.takesConnections ?? true;
}

/** Runs one of the statements above for each row, and returns what each call has returned. */
export async function execute<Called>(
  server: Server,
  conn: Connection,
  sql: string,
  rows: object[],
): Promise<Called[]> {
  const { actual } = server;
  // The id changes when PostgreSQL restarts, so one that does not match is asked for again.
  for (const known of actual.databaseId ? [actual.databaseId, undefined] : [undefined]) {
    const database = known ?? (actual.databaseId = await askForDatabase(server));
    const numbered = JSON.stringify(rows.map((row, position) => ({ ...row, position, database })));
    let called;
    try {
      [{ called }] = (await conn.query(sql, [numbered])).rows as [{ called: string | null }];
    } catch (cause) {
      throw explained(cause);
    }
    if (called !== null) return JSON.parse(called) as Called[];
  }
  throw new WrongDatabase(`\`conn\` is not on the database that ${server.endpoint.url} uses. ${FIX}`);
}

async function askForDatabase(server: Server): Promise<string> {
  const { id } = await server.call<{ id: string | null }>("GET", "/api/database");
  if (id !== null) return id;
  throw new WrongDatabase(
    `${server.endpoint.url} does not keep its jobs in PostgreSQL, so it would never see what is sent on \`conn\`. ` +
      "Start it with `--postgres URL`, or leave out `conn`",
  );
}

/** Returns millpond's own error in place of the driver's, if there is one. */
function explained(cause: unknown): unknown {
  const code = String((cause as Thrown).code);
  if (NOT_INSTALLED.includes(code)) {
    return new WrongDatabase(`\`conn\` is on a database without millpond. ${FIX}`, { cause });
  }
  const Kind = BY_CODE[code];
  return Kind ? new Kind(messageOf(cause), { cause }) : cause;
}
