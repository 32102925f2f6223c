// What the native API returns, as far as the dashboard reads it. Only the type checker sees this file.

type Right = "send" | "receive" | "read" | "purge" | "manage";
type State = "ready" | "leased" | "scheduled" | "dead" | "done" | "canceled";
type Counts = Record<"ready" | "leased" | "scheduled" | "dead", number>;
type Child = Node | string | false | null | undefined | Child[];

interface Me {
  name: string | null;
  role: string | null;
  rights: Right[];
  has_users: boolean;
  version: string | null;
}

interface Vitals {
  name: string;
  paused: boolean;
  counts: Counts;
  oldest_ready_seconds: number | null;
  oldest_attempt_seconds: number | null;
  lacks_workers: boolean;
  sent: number;
  acked: number;
  nacked: number;
}

interface Queue {
  name: string;
  paused: boolean;
  counts: Counts;
  settings: Record<string, any>;
}

interface Content {
  body?: string;
  body_base64?: string;
  content_type?: string | null;
  headers?: Record<string, string>;
}

interface Job extends Content {
  id: string;
  state: State;
  priority: number;
  key: string | null;
  attempt: number;
  max_attempts: number;
  created_at: string;
  last_error: string | null;
  cause?: string;
  finished_at: string | null;
  deliver_at?: string;
  expires_at?: string;
  worker?: string | null;
  leased_at?: string;
  lease_expires_at?: string | null;
  waiting?: { reason: string; detail: string };
}

interface Group {
  name: string;
  cursor: number;
  lag: number;
  skipped: number;
  overdue: number;
  stuck: { offset: number; attempt: number; error: string } | null;
  max_attempts: number;
  backoff: { min: string; max: string };
  dead_letter_queue: string;
}

interface Topic {
  name: string;
  start_offset: number;
  end_offset: number;
  retain_for: string;
  retain_bytes: number | string | null;
  drop_unread: boolean;
  fault: string | null;
  groups: Group[];
}

interface TopicMessage extends Content {
  offset: number;
  created_at: string;
}

interface Schedule {
  name: string;
  cron?: string;
  calendar?: object;
  timezone: string;
  queue: string;
  message: Content;
  paused: boolean;
  runs: number;
  max_runs: number | null;
  next_runs: string[];
  history: { due_at: string; sent_at: string; id: string }[];
  last_error: string | null;
}

/** What a page's function returns. */
interface View {
  title: string;
  content: Child;
}
