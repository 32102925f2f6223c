//! Matches a schema's regular expressions within a budget of work, which no library's search can
//! do.
//!
//! `regex-automata` builds the automata, and this module steps through them. Each look-around is a
//! separate automaton. An empty capture group takes its place in the pattern, and the search runs
//! the look-around when it reaches that group.

use std::collections::HashMap;

use regex_automata::Input;
use regex_automata::hybrid::dfa::DFA;
use regex_automata::nfa::thompson::{self, NFA, State};
use regex_automata::util::primitives::StateID;
use regex_syntax::ast;
use regex_syntax::hir::{Capture, Hir, HirKind, Repetition};

use crate::budget::{Budget, Exhausted};

/// The shortest text that is searched with a lazy DFA. The DFA is quicker for each byte, but it
/// starts cold, and building each of its states costs in proportion to the NFA's size.
const LEAST_BYTES_FOR_DFA: usize = 2048;
const MOST_STATES_FOR_DFA: usize = 1000;
/// How many transitions missing from the DFA's cache a search computes before it falls back to the
/// NFA.
const MOST_DFA_MISSES: usize = 500;

pub struct Pattern {
    nfa: NFA,
    /// The look-arounds. Capture group 1 stands for the first, and so on.
    looks: Vec<Look>,
    dfa: Option<Box<DFA>>,
    /// The most bytes that a match can have.
    longest: Option<usize>,
}

/// A look-ahead or a look-behind.
struct Look {
    kind: LookKind,
    pattern: Pattern,
}

#[derive(Clone, Copy)]
struct LookKind {
    is_ahead: bool,
    is_negated: bool,
}

pub enum BadPattern {
    Malformed,
    TooLarge,
}

impl From<Exhausted> for BadPattern {
    fn from(_: Exhausted) -> Self {
        Self::TooLarge
    }
}

/// A pool of memory that the searches of one check share. Each search takes an item out while it
/// runs, since a look-around starts a search inside another.
#[derive(Default)]
pub struct Scratch(Vec<Threads>);

#[derive(Default)]
struct Threads {
    /// For each NFA state, the last round that reached it. A round handles one byte of the text.
    /// Storing the round's number, not a flag, saves clearing this between rounds.
    reached: Vec<u64>,
    round: u64,
    current: Vec<StateID>,
    next: Vec<StateID>,
}

/// Where a match may lie.
#[derive(Clone, Copy)]
enum Span {
    Anywhere,
    StartsAt(usize),
    EndsAt(usize),
}

impl Pattern {
    /// Compiles `source`, which is in ECMA 262's syntax. The budget is in bytes of memory.
    pub fn new(source: &str, budget: &mut Budget) -> Result<Self, BadPattern> {
        budget.spend(parsing_cost(source))?;
        let translated =
            jsonschema_regex::to_rust_regex(source).map_err(|()| BadPattern::Malformed)?;
        let (hir, kinds) = parse(translated.into_owned())?;
        Self::build(&hir, &kinds, budget)
    }

    fn build(hir: &Hir, kinds: &Kinds, budget: &mut Budget) -> Result<Self, BadPattern> {
        let mut looks = Vec::new();
        let hir = without_looks(hir, kinds, &mut looks, budget)?;
        let config = NFA::config().nfa_size_limit(Some(budget.left() as usize));
        let nfa = thompson::Compiler::new().configure(config).build_from_hir(&hir);
        let nfa = nfa.map_err(|_| BadPattern::TooLarge)?;
        // The extra 4096 stands for time, not memory: even a small automaton has tables to fill.
        budget.spend(4096 + nfa.memory_usage())?;
        let suits_dfa = looks.is_empty() && nfa.states().len() <= MOST_STATES_FOR_DFA;
        let dfa = suits_dfa.then(|| DFA::builder().build_from_nfa(nfa.clone()).ok()).flatten();
        Ok(Self { nfa, looks, dfa: dfa.map(Box::new), longest: hir.properties().maximum_len() })
    }

    pub fn is_match(
        &self,
        text: &str,
        scratch: &mut Scratch,
        budget: &mut Budget,
    ) -> Result<bool, Exhausted> {
        if let Some(dfa) = self.dfa.as_ref().filter(|_| text.len() >= LEAST_BYTES_FOR_DFA)
            && let Some(is_match) = search_dfa(dfa, text, budget)?
        {
            return Ok(is_match);
        }
        self.search(text, Span::Anywhere, scratch, budget)
    }

    /// Searches with the NFA, following all paths through it side by side, a byte at a time.
    fn search(
        &self,
        text: &str,
        span: Span,
        scratch: &mut Scratch,
        budget: &mut Budget,
    ) -> Result<bool, Exhausted> {
        let mut threads = scratch.0.pop().unwrap_or_default();
        let states = self.nfa.states().len();
        budget.spend(40 + 8 * states.saturating_sub(threads.reached.len()))?;
        threads.reached.resize(states.max(threads.reached.len()), 0);
        threads.current.clear();
        threads.next.clear();
        let (first, last_start, end) = match span {
            Span::Anywhere if self.nfa.is_always_start_anchored() => (0, 0, text.len()),
            Span::Anywhere => (0, text.len(), text.len()),
            Span::StartsAt(at) => (at, at, text.len()),
            Span::EndsAt(at) => (at.saturating_sub(self.longest.unwrap_or(at)), at, at),
        };
        let mut is_match = false;
        for at in first..=end {
            if at <= last_start && text.is_char_boundary(at) {
                threads.current.push(self.nfa.start_anchored());
            }
            is_match = self.step(text, at, &mut threads, scratch, budget)?
                && (at == end || !matches!(span, Span::EndsAt(_)));
            if is_match || (threads.current.is_empty() && at >= last_start) {
                break;
            }
        }
        scratch.0.push(threads);
        Ok(is_match)
    }

    /// Advances every live NFA state over the byte at `at`, and returns whether a match ends before
    /// that byte.
    fn step(
        &self,
        text: &str,
        at: usize,
        threads: &mut Threads,
        scratch: &mut Scratch,
        budget: &mut Budget,
    ) -> Result<bool, Exhausted> {
        let Threads { reached, round, current, next } = threads;
        let bytes = text.as_bytes();
        let mut is_match = false;
        *round += 1;
        budget.spend(8)?;
        while let Some(id) = current.pop() {
            budget.spend(8)?;
            if std::mem::replace(&mut reached[id.as_usize()], *round) == *round {
                continue;
            }
            match self.nfa.state(id) {
                State::ByteRange { trans } if trans.matches(bytes, at) => next.push(trans.next),
                State::Sparse(sparse) => {
                    budget.spend(sparse.transitions.len())?;
                    next.extend(sparse.matches(bytes, at));
                }
                State::Dense(dense) => next.extend(dense.matches(bytes, at)),
                State::Union { alternates } => current.extend_from_slice(alternates),
                State::BinaryUnion { alt1, alt2 } => current.extend([*alt1, *alt2]),
                State::Look { look, next } => {
                    budget.spend(if at < bytes.len() && !bytes[at].is_ascii() {
                        80
                    } else {
                        10
                    })?;
                    if self.nfa.look_matcher().matches(*look, bytes, at) {
                        current.push(*next);
                    }
                }
                State::Capture { next, group_index, slot, .. } => {
                    let opens_look = group_index.as_usize() > 0 && slot.as_usize() % 2 == 0;
                    if !opens_look
                        || self.looks[group_index.as_usize() - 1]
                            .holds(text, at, scratch, budget)?
                    {
                        current.push(*next);
                    }
                }
                State::Match { .. } => is_match = true,
                State::ByteRange { .. } | State::Fail => {}
            }
        }
        std::mem::swap(current, next);
        Ok(is_match)
    }
}

impl Look {
    fn holds(
        &self,
        text: &str,
        at: usize,
        scratch: &mut Scratch,
        budget: &mut Budget,
    ) -> Result<bool, Exhausted> {
        let span = if self.kind.is_ahead { Span::StartsAt(at) } else { Span::EndsAt(at) };
        Ok(self.pattern.search(text, span, scratch, budget)? != self.kind.is_negated)
    }
}

/// Searches with the lazy DFA. Returns `None` if the DFA needs too many states to be of use.
fn search_dfa(dfa: &DFA, text: &str, budget: &mut Budget) -> Result<Option<bool>, Exhausted> {
    let miss_cost = 500 + 10 * dfa.get_nfa().states().len();
    budget.spend(4 * miss_cost)?;
    let mut cache = dfa.create_cache();
    let mut misses = 0;
    let Ok(mut state) = dfa.start_state_forward(&mut cache, &Input::new(text)) else {
        return Ok(None);
    };
    for byte in text.bytes() {
        if state.is_tagged() {
            break;
        }
        budget.spend(4)?;
        let known = dfa.next_state_untagged(&cache, state, byte);
        if !known.is_unknown() {
            state = known;
            continue;
        }
        budget.spend(miss_cost)?;
        misses += 1;
        match dfa.next_state(&mut cache, state, byte) {
            Ok(next) if misses <= MOST_DFA_MISSES => state = next,
            _ => return Ok(None),
        }
    }
    if state.is_match() || state.is_dead() {
        return Ok(Some(state.is_match()));
    }
    Ok(dfa.next_eoi_state(&mut cache, state).ok().map(|end| end.is_match()))
}

/// Estimates the cost of parsing a pattern, since the parsers take no limit. It counts what can
/// make them slow: Unicode's tables, folding the case of a class, and each construct after which
/// parsing starts again.
fn parsing_cost(source: &str) -> usize {
    let count =
        |words: &[&str]| words.iter().map(|word| source.matches(word).count()).sum::<usize>();
    let ignores_case = source
        .split("(?")
        .skip(1)
        .any(|group| group.bytes().take_while(u8::is_ascii_alphabetic).any(|flag| flag == b'i'));
    let folded = if ignores_case { count(&["[", r"\p", r"\P", r"\W", r"\D", r"\S"]) } else { 0 };
    let restarts = count(&[r"\c", r"\0", r"\b", "(?=", "(?!", "(?<"]);
    source.len() * (256 + 16 * restarts) + (count(&[r"\p", r"\P"]) << 14) + (folded << 18)
}

/// The look-arounds, by the names of the groups that they have been turned into.
type Kinds = HashMap<String, LookKind>;

/// Parses a pattern, and turns each look-around into a named group. The parser does not support
/// look-arounds, but its error says where one starts.
fn parse(mut source: String) -> Result<(Hir, Kinds), BadPattern> {
    let mut kinds = Kinds::new();
    loop {
        let start = match regex_syntax::parse(&source) {
            Ok(hir) => return Ok((hir, kinds)),
            Err(regex_syntax::Error::Parse(error))
                if *error.kind() == ast::ErrorKind::UnsupportedLookAround =>
            {
                error.span().start.offset
            }
            Err(_) => return Err(BadPattern::Malformed),
        };
        let opener =
            ["(?=", "(?!", "(?<=", "(?<!"].into_iter().find(|it| source[start..].starts_with(it));
        let opener = opener.ok_or(BadPattern::Malformed)?;
        let name = format!("look.{}", kinds.len());
        source.replace_range(start..start + opener.len(), &format!("(?<{name}>"));
        let kind = LookKind { is_ahead: !opener.contains('<'), is_negated: opener.contains('!') };
        kinds.insert(name, kind);
    }
}

/// Moves each look-around to `looks`, leaves an empty group in its place, and drops all other
/// groups.
fn without_looks(
    hir: &Hir,
    kinds: &Kinds,
    looks: &mut Vec<Look>,
    budget: &mut Budget,
) -> Result<Hir, BadPattern> {
    let mut each = |parts: &[Hir]| -> Result<Vec<Hir>, BadPattern> {
        parts.iter().map(|part| without_looks(part, kinds, looks, budget)).collect()
    };
    Ok(match hir.kind() {
        HirKind::Concat(parts) => Hir::concat(each(parts)?),
        HirKind::Alternation(parts) => Hir::alternation(each(parts)?),
        &HirKind::Repetition(Repetition { min, max, greedy, ref sub }) => {
            let sub = Box::new(without_looks(sub, kinds, looks, budget)?);
            Hir::repetition(Repetition { min, max, greedy, sub })
        }
        HirKind::Capture(Capture { name, sub, .. }) => {
            let Some(&kind) = name.as_deref().and_then(|name| kinds.get(name)) else {
                return without_looks(sub, kinds, looks, budget);
            };
            looks.push(Look { kind, pattern: Pattern::build(sub, kinds, budget)? });
            Hir::capture(Capture {
                index: looks.len() as u32,
                name: None,
                sub: Hir::empty().into(),
            })
        }
        _ => hir.clone(),
    })
}
