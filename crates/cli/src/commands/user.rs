//! The `user` commands, which edit the users in a server's configuration file and leave the rest of
//! the file as it is.

use std::fs::{self, File, Permissions};
use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use millpond_server::{Role, Users, secrets};
use millpond_text as text;
use serde_json::json;
use toml_edit::{Array, DocumentMut, Item, Table, TableLike, value};

use super::Done;
use super::serve::security;
use crate::config::{self, Config, Layers};
use crate::failure::Failure;
use crate::output;

const MOST_PASSWORD_BYTES: usize = 1024;

/// Keep the users of a server, in its configuration file
#[derive(Args)]
#[command(after_help = "\
A running server takes up the changes on SIGHUP.

Examples:
  millpond user add ada --role admin --config millpond.toml
  millpond user add mailer --role worker --queues 'emails*' --token --config millpond.toml
  millpond user key mailer --config millpond.toml")]
pub struct User {
    #[command(subcommand)]
    command: Command,
    /// The server's TOML file, which is created if missing
    #[arg(long, global = true, value_name = "FILE", env = "MILLPOND_CONFIG")]
    config: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    /// Add a user, with a password from standard input or a prompt
    Add {
        name: String,
        /// admin, worker (send, receive, settle), producer (send only) or viewer (read only)
        #[arg(long)]
        role: Role,
        /// Only the queues and topics that match, with * and ?; repeat it for several [default:
        /// all]
        #[arg(long, value_name = "GLOB")]
        queues: Vec<String>,
        /// Print an API token, in place of asking for a password
        #[arg(long)]
        token: bool,
        /// Print an access key for SQS's clients, in place of asking for a password
        #[arg(long, conflicts_with = "token")]
        key: bool,
    },
    /// Change a user's password
    Password { name: String },
    /// Print a new API token. Only its hash is kept
    Token {
        name: String,
        /// End the user's other tokens
        #[arg(long)]
        replace: bool,
    },
    /// Print a new access key, with which SQS's clients sign. The file keeps its secret
    Key {
        name: String,
        /// End the user's other keys
        #[arg(long)]
        replace: bool,
    },
    /// Delete a user
    Delete { name: String },
    /// List the users
    List,
}

/// The credentials that a command has made, and has to print.
enum Made {
    Nothing,
    Token(String),
    Key { id: String, secret: String },
}

impl User {
    pub fn run(self, json: bool) -> Done {
        let no_file =
            || Failure::Usage("give the server's file, as in --config millpond.toml".into());
        let path = self.config.ok_or_else(no_file)?;
        let path = path.canonicalize().unwrap_or(path);
        // The password is asked for before the lock is taken, since a person can take long to type
        // it.
        let password_hash = match &self.command {
            Command::List => {
                return list(&read(&path, &config::read(&path).map_err(Failure::Failed)?)?, json);
            }
            Command::Add { name, token: false, key: false, .. } | Command::Password { name } => {
                edit(&mut load(&path)?, &self.command, None)?;
                Some(secrets::hash_password(&ask_password(name)?))
            }
            _ => None,
        };
        let cannot =
            |error: io::Error| Failure::Failed(format!("cannot write {}: {error}", path.display()));
        let dir = path.parent().filter(|dir| *dir != "").unwrap_or(Path::new("."));
        // The lock is on the directory, since each edit replaces the file.
        let lock = File::open(dir).and_then(|dir| dir.lock().map(|()| dir)).map_err(cannot)?;
        let mut document = load(&path)?;
        let made = edit(&mut document, &self.command, password_hash)?;
        let text = document.to_string();
        security::users(&read(&path, &text)?).map_err(Failure::Failed)?;
        let has_secret = matches!(made, Made::Key { .. });
        replace(&path, dir, &text, has_secret).and_then(|()| lock.sync_all()).map_err(cannot)?;
        output::note(&format!("saved {}; a running server takes it up on SIGHUP", path.display()));
        match (made, json) {
            (Made::Nothing, true) => output::json(&json!({"token": null}))?,
            (Made::Nothing, false) => {}
            (Made::Token(token), true) => output::json(&json!({"token": token}))?,
            (Made::Token(token), false) => output::line(&token)?,
            (Made::Key { id, secret }, true) => {
                output::json(&json!({"access_key_id": id, "secret_access_key": secret}))?
            }
            (Made::Key { id, secret }, false) => {
                output::line(&format!("AWS_ACCESS_KEY_ID={id}"))?;
                output::line(&format!("AWS_SECRET_ACCESS_KEY={secret}"))?;
            }
        }
        Ok(())
    }
}

fn read(path: &Path, text: &str) -> Result<Config, Failure> {
    let mut layers = Layers::default();
    layers.text(text, path).and_then(|()| layers.config()).map_err(Failure::Failed)
}

/// Reads and checks the file, and returns it in a form that can be edited. A missing file is empty.
fn load(path: &Path) -> Result<DocumentMut, Failure> {
    let text =
        if path.exists() { config::read(path).map_err(Failure::Failed)? } else { String::new() };
    read(path, &text)?;
    text.parse().map_err(|error: toml_edit::TomlError| {
        Failure::Failed(format!("{}: {}", path.display(), error.message()))
    })
}

/// Applies `command` to the file's users.
fn edit(
    document: &mut DocumentMut,
    command: &Command,
    password_hash: Option<String>,
) -> Result<Made, Failure> {
    let mut heading = Table::new();
    heading.set_implicit(true);
    let users = document.entry("users").or_insert(heading.into());
    let users = users.as_table_like_mut().expect("the file has been checked");
    let user = match command {
        Command::Add { name, role, queues, .. } => {
            Users::check_name(name).map_err(Failure::Usage)?;
            if users.contains_key(name) {
                return Err(Failure::Failed(format!(
                    "there is a user {name:?} already; delete it first, or run `millpond user password`"
                )));
            }
            let mut user = Table::from_iter([("role", role.to_string())]);
            if !queues.is_empty() {
                user["queues"] = value(Array::from_iter(queues));
            }
            users.insert(name, user.into());
            find(users, name)?
        }
        Command::Password { name } | Command::Token { name, .. } | Command::Key { name, .. } => {
            find(users, name)?
        }
        Command::Delete { name } => {
            find(users, name)?;
            users.remove(name);
            return Ok(Made::Nothing);
        }
        Command::List => return Ok(Made::Nothing),
    };
    if let Some(hash) = password_hash {
        user.insert("password_hash", value(hash));
    }
    let replaces = matches!(
        command,
        Command::Token { replace: true, .. } | Command::Key { replace: true, .. }
    );
    Ok(match command {
        Command::Add { token: true, .. } | Command::Token { .. } => {
            let (token, hash) = secrets::new_token();
            add_to_list(user, "token_hashes", hash, replaces);
            Made::Token(token)
        }
        Command::Add { key: true, .. } | Command::Key { .. } => {
            let (id, secret) = secrets::new_access_key();
            add_to_list(user, "access_keys", format!("{id}:{secret}"), replaces);
            Made::Key { id, secret }
        }
        _ => Made::Nothing,
    })
}

/// Adds an item to one of a user's lists, which the file can also have as text with commas.
fn add_to_list(user: &mut dyn TableLike, list: &str, item: String, replaces: bool) {
    let old = user.get(list).filter(|_| !replaces);
    let one = || old.and_then(Item::as_str).into_iter().flat_map(|text| text.split(',')).collect();
    let mut items = old.and_then(Item::as_array).cloned().unwrap_or_else(one);
    items.push(item);
    user.insert(list, value(items));
}

fn find<'a>(users: &'a mut dyn TableLike, name: &str) -> Result<&'a mut dyn TableLike, Failure> {
    let found = users.get_mut(name).and_then(Item::as_table_like_mut);
    found.ok_or_else(|| {
        Failure::Failed(format!("there is no user {name:?}; `millpond user list` shows them"))
    })
}

fn ask_password(name: &str) -> Result<String, Failure> {
    let password = if io::stdin().is_terminal() {
        let password =
            rpassword::prompt_password(format!("Password for {}: ", text::sanitize(name)))?;
        if password != rpassword::prompt_password("Again: ")? {
            return Err(Failure::Failed("the passwords differ; nothing was changed".into()));
        }
        password
    } else {
        let mut bytes = Vec::new();
        // Read at most four times the limit, which is enough to tell that a password is too long,
        // even in UTF-16.
        io::stdin().take(4 * MOST_PASSWORD_BYTES as u64).read_to_end(&mut bytes)?;
        let text = text::decode(&bytes)
            .map_err(|fault| Failure::Usage(format!("the password: {fault}")))?;
        text.trim_matches(['\r', '\n']).into()
    };
    // Not every protocol's headers can carry control characters, or spaces at the ends of a value.
    if !(1..=MOST_PASSWORD_BYTES).contains(&password.len())
        || password.contains(char::is_control)
        || password.trim() != password
    {
        return Err(Failure::Usage(format!(
            "give a password on standard input: one line of up to {MOST_PASSWORD_BYTES} bytes, with no space at its ends. \
             Or use a token"
        )));
    }
    Ok(password)
}

/// Replaces the file atomically, so that a reload never reads half of it. An existing file keeps
/// its owner and permissions, and a new one can be read only by its owner. One that gets a secret
/// is closed to all but its owner and its group.
fn replace(path: &Path, dir: &Path, text: &str, has_secret: bool) -> io::Result<()> {
    let mut file = tempfile::Builder::new().prefix(".millpond-").tempfile_in(dir)?;
    if let Ok(old) = fs::metadata(path) {
        fchown(file.as_file(), Some(old.uid()), Some(old.gid()))?;
        let mode = if has_secret { old.mode() & !0o007 } else { old.mode() };
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        if mode != old.mode() {
            output::note(&format!(
                "{} now has a secret, so only its owner and its group can read it",
                path.display()
            ));
        }
    }
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(|error| error.error)
}

fn list(config: &Config, json: bool) -> Done {
    let users = config.users.iter().map(|(name, user)| {
        let role = user.role.as_ref().map(|role| role.0.to_string());
        let queues = user.queues.as_ref().map(|list| &list.0);
        (
            name,
            role,
            queues,
            user.password_hash.is_some(),
            user.token_hashes.as_ref().map_or(0, |list| list.0.len()),
            user.access_keys.as_ref().map_or(0, |list| list.0.len()),
        )
    });
    if json {
        let show = |(name, role, queues, password, tokens, keys)| json!({"name": name, "role": role, "queues": queues, "has_password": password, "tokens": tokens, "keys": keys});
        return Ok(output::json(&json!({"users": users.map(show).collect::<Vec<_>>()}))?);
    }
    let rows = users.map(|(name, role, queues, password, tokens, keys)| {
        let queues = queues.map_or("*".into(), |queues| queues.join(", "));
        let password = if password { "yes" } else { "no" };
        [
            name.clone(),
            role.unwrap_or_default(),
            queues,
            password.into(),
            tokens.to_string(),
            keys.to_string(),
        ]
    });
    Ok(output::table(["USER", "ROLE", "QUEUES", "PASSWORD", "TOKENS", "KEYS"], rows)?)
}
