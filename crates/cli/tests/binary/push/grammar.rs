//! Frames that are generated from the EBNF in TTMP's manual, and replies that are checked against
//! it.

use std::collections::{BTreeSet, HashMap};

use super::*;

const MANUAL: &str = include_str!("../../../../../docs/ttmp.md");

enum Rule {
    Bytes(Vec<u8>),
    /// Any one of these bytes.
    OneOf(Vec<u8>),
    Named(String),
    All(Vec<Rule>),
    Any(Vec<Rule>),
    Repeat(Box<Rule>, usize),
}

struct Grammar(HashMap<String, Rule>);

type Tokens<'a> = std::iter::Peekable<std::str::SplitAsciiWhitespace<'a>>;

impl Grammar {
    fn from_manual() -> Self {
        let text = MANUAL.split("```").find_map(|block| block.strip_prefix("ebnf")).unwrap();
        let mut tokens = text.split_ascii_whitespace().peekable();
        let mut rules = HashMap::new();
        while let Some(name) = tokens.next() {
            assert_eq!(tokens.next(), Some("="));
            rules.insert(name.to_owned(), Self::choice(&mut tokens));
        }
        Self(rules)
    }

    /// Parses alternatives up to and including the closing bracket or semicolon.
    fn choice(tokens: &mut Tokens) -> Rule {
        let mut choices = Vec::new();
        let mut sequence = Vec::new();
        loop {
            let token = tokens.next().unwrap();
            let one_of = |is: fn(&u8) -> bool| Rule::OneOf((0..=255).filter(is).collect());
            let rule = match token {
                "|" | ")" | "]" | "}" | ";" => {
                    choices.push(Rule::All(std::mem::take(&mut sequence)));
                    if token == "|" {
                        continue;
                    }
                    return Rule::Any(choices);
                }
                "(" => Self::choice(tokens),
                "[" => Rule::Repeat(Self::choice(tokens).into(), 1),
                "{" => Rule::Repeat(Self::choice(tokens).into(), usize::MAX),
                "byte" => one_of(|_| true),
                "letter" => one_of(u8::is_ascii_alphabetic),
                "digit" => one_of(u8::is_ascii_digit),
                "SP" => Rule::OneOf(b" ".into()),
                "CR" => Rule::OneOf(b"\r".into()),
                "LF" => Rule::OneOf(b"\n".into()),
                "NUL" => Rule::OneOf(b"\0".into()),
                "-" => {
                    let Some(Rule::OneOf(bytes)) = sequence.last_mut() else { panic!("a stray -") };
                    assert_eq!(tokens.next(), Some("("));
                    let banned = Self::choice(tokens);
                    let none = Self(HashMap::new());
                    bytes.retain(|byte| none.ends(&banned, &[*byte], [0].into()).is_empty());
                    continue;
                }
                _ if token.starts_with('"') => Rule::Bytes(token.trim_matches('"').into()),
                name => Rule::Named(name.into()),
            };
            sequence.push(rule);
        }
    }

    /// Returns random text that matches `rule`. The text of each named rule on the way is added to
    /// `parts`.
    fn generate(
        &self,
        rule: &Rule,
        random: &mut fastrand::Rng,
        parts: &mut Vec<(String, Vec<u8>)>,
    ) -> Vec<u8> {
        match rule {
            Rule::Bytes(bytes) => bytes.clone(),
            Rule::OneOf(bytes) => {
                // The bytes that delimit frames are favored. Only a body may have bytes that are
                // not ASCII.
                let likely: Vec<_> =
                    b"a: \r\n/".iter().filter(|byte| bytes.contains(byte)).collect();
                let allowed = bytes.iter().filter(|byte| byte.is_ascii() || bytes.contains(&b'\n'));
                let pool =
                    if likely.len() > 2 && random.bool() { likely } else { allowed.collect() };
                vec![*random.choice(pool).unwrap()]
            }
            Rule::Named(name) => {
                let text = self.generate(&self.0[name], random, parts);
                parts.push((name.clone(), text.clone()));
                text
            }
            Rule::All(rules) => {
                rules.iter().flat_map(|rule| self.generate(rule, random, parts)).collect()
            }
            Rule::Any(rules) => self.generate(&rules[random.usize(..rules.len())], random, parts),
            Rule::Repeat(rule, most) => (0..random.usize(..=6.min(*most)))
                .flat_map(|_| self.generate(rule, random, parts))
                .collect(),
        }
    }

    /// Returns every position in `text` where a match of `rule` can end, if it begins at one of
    /// `starts`.
    fn ends(&self, rule: &Rule, text: &[u8], starts: BTreeSet<usize>) -> BTreeSet<usize> {
        let after = |length: usize, fits: &dyn Fn(&[u8]) -> bool| {
            let fitting =
                starts.iter().filter(|at| text.get(**at..**at + length).is_some_and(fits));
            fitting.map(|at| at + length).collect()
        };
        match rule {
            _ if starts.is_empty() => starts,
            Rule::Bytes(bytes) => after(bytes.len(), &|found| found == bytes),
            Rule::OneOf(bytes) => after(1, &|found| bytes.contains(&found[0])),
            Rule::Named(name) => self.ends(&self.0[name], text, starts),
            Rule::All(rules) => {
                rules.iter().fold(starts, |starts, rule| self.ends(rule, text, starts))
            }
            Rule::Any(rules) => {
                rules.iter().flat_map(|rule| self.ends(rule, text, starts.clone())).collect()
            }
            Rule::Repeat(rule, most) => {
                let mut all = starts.clone();
                let mut new = starts;
                for _ in 0..*most {
                    new = &self.ends(rule, text, new) - &all;
                    if new.is_empty() {
                        break;
                    }
                    all.extend(&new);
                }
                all
            }
        }
    }

    /// Returns the length of the longest start of `text` that matches the named rules in a row.
    fn longest(&self, names: &[&str], text: &[u8]) -> Option<usize> {
        let rule = Rule::All(names.iter().map(|name| Rule::Named((*name).into())).collect());
        self.ends(&rule, text, [0].into()).pop_last()
    }

    /// Splits what follows a SEND's first line into headers and body. Every leading line that
    /// matches a header is one.
    fn split<'a>(&self, mut rest: &'a [u8]) -> (serde_json::Map<String, Value>, &'a [u8]) {
        let mut headers = serde_json::Map::new();
        while let Some(end) = self.longest(&["header", "EOL"], rest) {
            let line = std::str::from_utf8(&rest[..end]).unwrap().trim_end_matches(['\r', '\n']);
            let (name, value) = line.split_once(": ").unwrap();
            headers.entry(name).or_insert(value.into());
            rest = &rest[end..];
        }
        (headers, &rest[self.longest(&["EOL"], rest).unwrap_or(0)..])
    }
}

/// Returns a TTMP client that has logged in, and has read the whole answer to that.
fn logged_in(pond: &Pond) -> Client {
    let (mut client, _) = Client::ttmp(pond);
    client.0.skip_until(b'\n').unwrap();
    client
}

/// Sends `frame` in random pieces, and returns the answer, which has to fit the grammar.
fn exchange(
    grammar: &Grammar,
    client: &mut Client,
    frame: &[u8],
    random: &mut fastrand::Rng,
) -> String {
    for piece in frame.chunks(random.usize(1..=frame.len())) {
        client.write(piece);
    }
    let mut reply = Vec::new();
    client.0.read_until(0, &mut reply).unwrap();
    client.0.read_until(b'\n', &mut reply).unwrap();
    assert_eq!(grammar.longest(&["reply"], &reply), Some(reply.len()), "{}", reply.escape_ascii());
    String::from_utf8(reply).unwrap()
}

#[test]
fn every_send_of_the_grammar_is_stored_as_it_was_written() {
    let grammar = Grammar::from_manual();
    let mut random = fastrand::Rng::with_seed(1);
    let pond = Pond::new(None);
    let mut client = logged_in(&pond);
    let mut stored = 0;
    for _ in 0..1000 {
        let mut parts = Vec::new();
        let frame = grammar.generate(&grammar.0["send"], &mut random, &mut parts);
        let part =
            |wanted: &str| parts.iter().find(|(name, _)| name == wanted).map(|(_, text)| text);
        let url = String::from_utf8(part("url").unwrap().clone()).unwrap();
        let answer = exchange(&grammar, &mut client, &frame, &mut random);
        let Some(id) = answer.strip_prefix("OK\nmessage-id: ").and_then(|rest| rest.lines().next())
        else {
            let is_about_url =
                ["destination", "reply address", " name ", "once decoded", "OK\noffset"];
            assert!(
                is_about_url.iter().any(|it| answer.contains(it)),
                "{}: {answer}",
                frame.escape_ascii()
            );
            continue;
        };
        let queue = url.split_once("/queue/").unwrap().1.replace('/', "%2F");
        let message = pond.api(&format!("GET /api/queues/{queue}/messages/{id}"), "");
        let first_line = frame.iter().position(|byte| *byte == b'\n').unwrap();
        let (headers, body) = grammar.split(&frame[first_line + 1..frame.len() - 1]);
        assert_eq!(message["headers"], Value::Object(headers), "{}", frame.escape_ascii());
        let message: millpond::Message = serde_json::from_value(message).unwrap();
        assert_eq!(message.body, body, "{}", frame.escape_ascii());
        stored += 1;
    }
    assert!(stored > 100, "{stored}");
}

#[test]
fn every_other_frame_of_the_grammar_is_understood() {
    let grammar = Grammar::from_manual();
    let mut random = fastrand::Rng::with_seed(2);
    let pond = Pond::new(None);
    let mut client = logged_in(&pond);
    let mut done = 0;
    for _ in 0..1000 {
        let frame = grammar.generate(&grammar.0["other"], &mut random, &mut Vec::new());
        let answer = exchange(&grammar, &mut client, &frame, &mut random);
        let is_unread = ["is not a command", "is not a header", "header is not UTF-8"];
        assert!(
            !is_unread.iter().any(|it| answer.contains(it)),
            "{}: {answer}",
            frame.escape_ascii()
        );
        done += usize::from(answer.starts_with("OK"));
        if frame.starts_with(b"LOGOUT") {
            assert_eq!(client.next(), None);
            client = logged_in(&pond);
        }
    }
    assert!(done > 200, "{done}");
}
