// Lets SIGTERM and Ctrl-C shut the process's workers down, in place of ending it at once.

const SIGNALS = ["SIGTERM", "SIGINT"] as const;
/** How long the program has to clean up after its last worker has ended. */
const TIME_TO_EXIT = 5000;

const listeners = new Set<() => void>();
/** Whether a signal has come that nothing else listens for, and that would have ended the process but for us. */
let owesExit = false;

function onSignal(signal: NodeJS.Signals): void {
  owesExit ||= process.listenerCount(signal) === 1;
  for (const listener of listeners) listener();
}

/** Calls `listener` at each signal, until the function that this returns is called. */
export function listenForSignals(listener: () => void): () => void {
  // Ours comes first, so that it can count a listener that is called only once.
  if (listeners.size === 0) for (const signal of SIGNALS) process.prependListener(signal, onSignal);
  listeners.add(listener);
  return () => {
    listeners.delete(listener);
    if (listeners.size > 0) return;
    for (const signal of SIGNALS) process.off(signal, onSignal);
    // An open pool or a listening server would otherwise keep the process for ever.
    if (owesExit) setTimeout(() => process.exit(), TIME_TO_EXIT).unref();
  };
}
