//! The password file, `~/.pgpass`.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use super::options::{ConnectionOptions, in_home, read_lines};

/// The entries of a password file.
#[derive(Default)]
pub struct Passwords {
    /// The fields of each line: a host, a port, a database, a user and the password.
    lines: Vec<Vec<String>>,
    /// What to say about the file, if there is one, when a login fails.
    pub hint: Option<String>,
}

impl Passwords {
    pub fn load(options: &ConnectionOptions) -> Self {
        let path = options.get("passfile").map(PathBuf::from).or_else(|| in_home(".pgpass"));
        let Some((path, Ok(metadata))) = path.as_ref().map(|path| (path, path.metadata())) else {
            return Self::default();
        };
        let lines = match metadata.permissions().mode() & 0o077 {
            0 => read_lines(path).map_err(|error| error.to_string()),
            _ => Err("others have access to it; run `chmod 600` on it".into()),
        };
        match lines {
            Ok(lines) => {
                let entries = lines.iter().filter(|line| !line.starts_with('#'));
                Self {
                    lines: entries.map(|line| fields(line)).collect(),
                    hint: Some(format!("the password was looked up in {}", path.display())),
                }
            }
            Err(fault) => Self {
                lines: Vec::new(),
                hint: Some(format!("{} is not used: {fault}", path.display())),
            },
        }
    }

    /// Returns the password on the first line that matches this host, port, database and user.
    pub fn find(&self, wanted: [&str; 4]) -> Option<&str> {
        let matches = |line: &&Vec<String>| {
            line.len() > wanted.len()
                && line.iter().zip(wanted).all(|(field, wanted)| field == "*" || field == wanted)
        };
        Some(&self.lines.iter().find(matches)?[wanted.len()])
    }
}

/// Splits a line at its colons. A backslash escapes the next character.
fn fields(line: &str) -> Vec<String> {
    let mut characters = line.chars();
    let mut all = Vec::new();
    let mut field = String::new();
    while let Some(character) = characters.next() {
        match character {
            ':' => all.push(std::mem::take(&mut field)),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            other => field.push(other),
        }
    }
    all.push(field);
    all
}
