//! libpq's options, and where they come from: the connection string, then a service, then
//! variables.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use millpond_core::check::quote;
use millpond_core::json::nearest;
use millpond_core::text::without_bom;

use crate::{Error, Result};

/// Each of libpq's options, and its environment variable if it has one.
#[rustfmt::skip]
const KNOWN: [(&str, &str); 43] = [
    ("host", "PGHOST"), ("hostaddr", "PGHOSTADDR"), ("port", "PGPORT"), ("dbname", "PGDATABASE"),
    ("user", "PGUSER"), ("password", "PGPASSWORD"), ("passfile", "PGPASSFILE"), ("service", "PGSERVICE"),
    ("options", "PGOPTIONS"), ("application_name", "PGAPPNAME"), ("fallback_application_name", ""),
    ("connect_timeout", "PGCONNECT_TIMEOUT"), ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("keepalives", ""), ("keepalives_idle", ""), ("keepalives_interval", ""), ("keepalives_count", ""),
    ("tcp_user_timeout", ""), ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"), ("sslnegotiation", "PGSSLNEGOTIATION"), ("sslsni", "PGSSLSNI"),
    ("sslrootcert", "PGSSLROOTCERT"), ("sslcrl", "PGSSLCRL"), ("sslcert", "PGSSLCERT"), ("sslkey", "PGSSLKEY"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"), ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("sslcertmode", "PGSSLCERTMODE"), ("gssencmode", "PGGSSENCMODE"),
    // These are in `UNSUPPORTED`.
    ("require_auth", "PGREQUIREAUTH"), ("requirepeer", "PGREQUIREPEER"), ("sslcrldir", "PGSSLCRLDIR"),
    ("replication", ""), ("sslpassword", ""),
    // These have no bearing here: text is always UTF-8, one host takes writes, and there is no
    // GSSAPI.
    ("client_encoding", ""), ("load_balance_hosts", ""), ("sslcompression", ""), ("krbsrvname", ""),
    ("gsslib", ""), ("gssdelegation", ""), ("min_protocol_version", ""), ("max_protocol_version", ""),
];

/// The options that are refused, each with advice. Ignoring one would give a connection other than
/// the one that was asked for.
const UNSUPPORTED: [(&str, &str); 5] = [
    ("require_auth", "use `channel_binding=require` or `sslmode=verify-full` instead"),
    ("requirepeer", "leave it out"),
    ("sslcrldir", "put the lists into one file, and name that in `sslcrl`"),
    ("replication", "leave it out"),
    ("sslpassword", "decrypt the key with `openssl pkey`"),
];

/// The values of the options that are set. It has no `Debug`, since it can contain the password.
#[derive(Default)]
pub struct ConnectionOptions(BTreeMap<&'static str, String>);

pub fn is_known(name: &str) -> bool {
    KNOWN.iter().any(|(known, _)| *known == name)
}

/// Returns the path of a file in the user's home directory.
pub fn in_home(name: &str) -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(name))
}

/// Reads the lines of a text file, whatever its line endings, and skips a byte order mark.
pub fn read_lines(path: &Path) -> std::io::Result<Vec<String>> {
    let text = std::fs::read_to_string(path)?;
    Ok(without_bom(&text).lines().flat_map(|line| line.split('\r')).map(Into::into).collect())
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

impl ConnectionOptions {
    /// Sets an option, replacing any earlier value. Fails if libpq has no such option.
    pub fn set(&mut self, name: &str, value: String) -> Result<()> {
        let (name, value) = match name {
            "requiressl" => {
                ("sslmode", if value.starts_with('1') { "require" } else { "prefer" }.into())
            }
            "ssl" if value == "true" => ("sslmode", "require".into()),
            "keepalives_retries" => ("keepalives_count", value),
            _ => (name, value),
        };
        let names = KNOWN.map(|(name, _)| name);
        let Some(known) = names.into_iter().find(|known| *known == name) else {
            let advice = nearest(name, names)
                .map_or("leave it out".into(), |near| format!("did you mean `{near}`?"));
            return Err(Error::invalid(format!(
                "PostgreSQL has no connection option {}; {advice}",
                quote(name)
            )));
        };
        self.0.insert(known, value);
        Ok(())
    }

    /// Fills in the options that are not set, from the service file and then from the environment.
    pub fn complete(mut self) -> Result<Self> {
        if let Some(service) = self.0.get("service").cloned().or_else(|| variable("PGSERVICE")) {
            for (name, value) in Self::of_service(&service)?.0 {
                self.0.entry(name).or_insert(value);
            }
        }
        for (name, variable_name) in KNOWN.into_iter().filter(|(_, variable)| !variable.is_empty())
        {
            if let Some(value) = variable(variable_name) {
                self.0.entry(name).or_insert(value);
            }
        }
        if variable("PGREQUIRESSL").is_some_and(|value| value.starts_with('1')) {
            self.0.entry("sslmode").or_insert("require".into());
        }
        match UNSUPPORTED.iter().find(|(name, _)| self.get(name).is_some()) {
            Some((name, advice)) => {
                Err(Error::invalid(format!("millpond does not support `{name}`; {advice}")))
            }
            None => Ok(self),
        }
    }

    fn of_service(service: &str) -> Result<Self> {
        let own =
            variable("PGSERVICEFILE").map(PathBuf::from).or_else(|| in_home(".pg_service.conf"));
        let shared = variable("PGSYSCONFDIR").unwrap_or("/etc/postgresql-common".into());
        let files: Vec<_> =
            own.into_iter().chain([Path::new(&shared).join("pg_service.conf")]).collect();
        for file in files.iter().filter(|file| file.exists()) {
            let fault =
                |what: String| Error::invalid(format!("cannot use {}: {what}", file.display()));
            let lines = read_lines(file).map_err(|error| fault(error.to_string()))?;
            let mut lines = lines.iter().map(|line| line.trim()).zip(1..);
            if !lines.any(|(line, _)| line.starts_with(&format!("[{service}]"))) {
                continue;
            }
            let section = lines.take_while(|(line, _)| !line.starts_with('['));
            let settings: Vec<_> =
                section.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')).collect();
            let mut options = Self::default();
            // In a service file, it is the first value that counts.
            for (line, number) in settings.into_iter().rev() {
                let pair = line.split_once('=');
                let (name, value) =
                    pair.ok_or_else(|| fault(format!("line {number} is not like host=db")))?;
                let set = options.set(name.trim(), value.trim().into());
                set.map_err(|error| fault(format!("line {number}: {error}")))?;
            }
            return Ok(options);
        }
        let files: Vec<_> = files.iter().map(|file| file.display().to_string()).collect();
        Err(Error::invalid(format!(
            "there is no service {} in {}",
            quote(service),
            files.join(" or ")
        )))
    }

    /// Returns an option's value. An empty value stands for the default, and gives `None`.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Returns the parts of a comma-separated value, which has one for each host.
    pub fn list(&self, name: &str) -> Vec<&str> {
        self.get(name).map_or(Vec::new(), |list| list.split(',').collect())
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let refuse = |_| Error::invalid(format!("`{name}` has to be a whole number"));
        self.get(name).map(|value| value.trim().parse().map_err(refuse)).transpose()
    }

    /// Returns what an option's value stands for among `choices`, and fails if it is none of them.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let Some(value) = self.get(name) else { return Ok(None) };
        let chosen = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(value));
        chosen.map(|(_, meaning)| Some(*meaning)).ok_or_else(|| {
            let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
            Error::invalid(format!("`{name}` is {}; use one of {}", quote(value), words.join(", ")))
        })
    }
}
