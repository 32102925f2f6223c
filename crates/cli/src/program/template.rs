//! The user's command with its placeholders, such as `gzip {}`, which an *item* fills in: a line of
//! `millpond run`'s list, or a job's body.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

/// The help text on placeholders, for each command that takes them.
pub const HELP: &str = "\
Placeholders, for the item logs/a.tar.gz:
  {}    logs/a.tar.gz      {/}   a.tar.gz      {//}  logs      {%}  the slot, from 1 to -j
  {.}   logs/a.tar         {/.}  a.tar         {{}}  a plain {}
  {#}   the item's number in the list, or the job's id";

/// The longest item. Linux refuses an argument of 128 KiB.
pub const LONGEST_ITEM: usize = 100_000;

/// The shells, whose `-c` takes a script.
const SHELLS: &str = "sh ash bash rbash csh tcsh dash fish ksh mksh zsh";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Placeholder {
    Whole,
    WithoutExtension,
    Name,
    Directory,
    Stem,
    Id,
    Slot,
}

const PLACEHOLDERS: [(&str, Placeholder); 7] = [
    ("{}", Placeholder::Whole),
    ("{.}", Placeholder::WithoutExtension),
    ("{/}", Placeholder::Name),
    ("{//}", Placeholder::Directory),
    ("{/.}", Placeholder::Stem),
    ("{#}", Placeholder::Id),
    ("{%}", Placeholder::Slot),
];

#[derive(PartialEq, Eq)]
enum Piece {
    Byte(u8),
    Placeholder(Placeholder),
}

pub struct Template {
    /// The program and its arguments.
    words: Vec<Vec<Piece>>,
    /// Which of the words is the script of a shell's `-c`.
    script: Option<usize>,
}

impl Template {
    pub fn parse(command: &[OsString]) -> Self {
        let words: Vec<_> = command.iter().map(|word| parse_word(word.as_bytes())).collect();
        // With `sh -c {}`, the items are meant to be scripts.
        let script = find_script(command).filter(|at| command[*at] != "{}");
        Self { words, script }
    }

    /// Adds the item as the last argument, unless the command has a place for it.
    pub fn or_item_last(mut self) -> Self {
        if !self.words.iter().flat_map(|word| placeholders(word)).any(Placeholder::is_of_item) {
            self.words.push(vec![Piece::Placeholder(Placeholder::Whole)]);
        }
        self
    }

    /// Returns whether each item has a program of its own, so that a missing one fails only that.
    pub fn has_varying_program(&self) -> bool {
        placeholders(&self.words[0]).next().is_some()
    }

    /// Returns the program and its arguments for one item, or why the item cannot be passed.
    pub fn fill(&self, item: &[u8], id: &str, slot: usize) -> Result<Vec<OsString>, String> {
        let fill_word = |(at, pieces): (usize, &Vec<Piece>)| {
            let mut word = Vec::new();
            for piece in pieces {
                match piece {
                    Piece::Byte(byte) => word.push(*byte),
                    Piece::Placeholder(placeholder) => {
                        let value = placeholder.value(item, id, slot)?;
                        if self.script == Some(at) {
                            check_is_plain(&value)?;
                        }
                        word.extend(value);
                    }
                }
            }
            Ok(OsString::from_vec(word))
        };
        self.words.iter().enumerate().map(fill_word).collect()
    }
}

impl Placeholder {
    fn is_of_item(self) -> bool {
        !matches!(self, Self::Id | Self::Slot)
    }

    fn value(self, item: &[u8], id: &str, slot: usize) -> Result<Vec<u8>, String> {
        if self.is_of_item() && item.len() > LONGEST_ITEM {
            return Err(format!("it has over {LONGEST_ITEM} bytes, which no argument can have"));
        } else if self.is_of_item() && item.contains(&0) {
            return Err("it has a NUL byte, which no argument can have".into());
        }
        let path = Path::new(OsStr::from_bytes(item));
        let name = path.file_name().unwrap_or(path.as_os_str());
        Ok(match self {
            Self::Whole => item.into(),
            Self::WithoutExtension => {
                let extension = path.extension().map(|it| [b".", it.as_bytes()].concat());
                extension.and_then(|it| item.strip_suffix(&it[..])).unwrap_or(item).into()
            }
            Self::Name => name.as_bytes().into(),
            Self::Stem => path.file_stem().unwrap_or(name).as_bytes().into(),
            Self::Directory => match path.parent().unwrap_or(path).as_os_str().as_bytes() {
                b"" => b".".into(),
                directory => directory.into(),
            },
            Self::Id => id.into(),
            Self::Slot => slot.to_string().into(),
        })
    }
}

/// Splits a word at its placeholders. One in a second pair of braces stands for its own text.
fn parse_word(mut rest: &[u8]) -> Vec<Piece> {
    let find = |text: &[u8]| PLACEHOLDERS.iter().find(|it| text.starts_with(it.0.as_bytes()));
    let mut pieces = Vec::new();
    while let [first, after_first @ ..] = rest {
        if let Some((text, _)) = find(after_first)
            && *first == b'{'
            && let Some(after) = after_first[text.len()..].strip_prefix(b"}")
        {
            pieces.extend(text.bytes().map(Piece::Byte));
            rest = after;
        } else if let Some((text, placeholder)) = find(rest) {
            pieces.push(Piece::Placeholder(*placeholder));
            rest = &rest[text.len()..];
        } else {
            pieces.push(Piece::Byte(*first));
            rest = after_first;
        }
    }
    pieces
}

fn placeholders(word: &[Piece]) -> impl Iterator<Item = Placeholder> {
    word.iter().filter_map(|piece| match piece {
        Piece::Placeholder(placeholder) => Some(*placeholder),
        Piece::Byte(_) => None,
    })
}

/// Returns the position of the script in a command such as `sudo bash -ceo pipefail SCRIPT`.
fn find_script(command: &[OsString]) -> Option<usize> {
    let is_shell = |word| SHELLS.split(' ').any(|shell| Path::new(word).ends_with(shell));
    let shell = command.iter().position(is_shell)?;
    let mut has_dash_c = false;
    let mut values_to_come = 0;
    for (at, word) in command.iter().enumerate().skip(shell + 1) {
        match word.as_bytes() {
            _ if values_to_come > 0 => values_to_come -= 1,
            [b'-', b'-', name @ ..] => has_dash_c |= name == b"command",
            [b'-' | b'+', flags @ ..] => {
                has_dash_c |= flags.contains(&b'c');
                values_to_come = flags.iter().filter(|flag| b"oO".contains(flag)).count();
            }
            _ if has_dash_c => return Some(at),
            _ => {}
        }
    }
    None
}

/// Refuses a value that a shell would not take as plain text. One that passes means the same inside
/// and outside quotes, so the script need not be understood.
fn check_is_plain(value: &[u8]) -> Result<(), String> {
    let is_plain =
        |byte: &u8| !byte.is_ascii() || byte.is_ascii_alphanumeric() || b"_-./:,@+".contains(byte);
    match value.iter().find(|byte| !is_plain(byte)) {
        None => Ok(()),
        Some(byte) => Err(format!(
            "it has the character {:?}, which the shell could read as code. Pass it beside the \
             script: sh -c 'gzip \"$1\"' sh {{}}. Where the script means the braces themselves, \
             double them: {{{{}}}}",
            char::from(*byte)
        )),
    }
}
