//! The part of the configuration that SIGHUP reads again: users and the certificate.

use millpond_server::{Address, Port, Security, Tls, UserConfig, Users};

use crate::config::{Config, UserKeys};

/// The keys of the configuration that a reload applies.
pub const KEYS: [&str; 6] =
    ["users", "anonymous", "anonymous_role", "tls_cert", "tls_key", "tls_optional"];

pub fn load(config: &Config) -> Result<Security, String> {
    let is_optional = config.tls_optional.as_ref().is_some_and(|optional| optional.0);
    let tls = match (&config.tls_cert, &config.tls_key) {
        (None, None) => None,
        (Some(certificate), Some(key)) => {
            Some(Tls::load(certificate, key, is_optional).map_err(|error| error.to_string())?)
        }
        _ => return Err("give both `tls_cert` and `tls_key`, or neither".into()),
    };
    Ok(Security { users: users(config)?, tls })
}

pub fn users(config: &Config) -> Result<Users, String> {
    let named = config.users.iter().map(
        |(name, UserKeys { role, queues, password_hash, token_hashes, access_keys })| {
            let user = UserConfig {
                role: role.as_ref().map(|role| role.0),
                queues: queues.as_ref().map(|queues| queues.0.clone()),
                password_hash: password_hash.as_ref().map(|hash| hash.0.clone()),
                token_hashes: token_hashes.iter().flat_map(|hashes| hashes.0.clone()).collect(),
                access_keys: access_keys.iter().flat_map(|keys| keys.0.clone()).collect(),
            };
            (name.clone(), user)
        },
    );
    let role = config.anonymous_role.as_ref().map(|role| role.0);
    let queues = config
        .anonymous
        .as_ref()
        .map(|queues| queues.0.clone())
        .filter(|queues| !queues.is_empty());
    if role.is_some() && config.anonymous.is_none() {
        return Err("`anonymous_role` needs `anonymous`, with the queues that it is for".into());
    } else if queues.iter().flatten().any(|name| ["true", "false"].contains(&&*name.to_lowercase()))
    {
        return Err("`anonymous` takes the names of queues, such as \"tlq\"".into());
    }
    let anonymous =
        queues.map(|queues| UserConfig { role, queues: Some(queues), ..Default::default() });
    Users::new(named.collect(), anonymous)
}

/// Refuses to listen beyond loopback unless some user, or anonymous access, is configured. It warns
/// if users would log in from there without TLS.
pub fn check_exposure(addresses: &[(Port, Address)], security: &Security) -> Result<(), String> {
    let exposed = addresses.iter().find_map(|(port, address)| Some((port, address.exposed()?)));
    let Some((port, address)) = exposed else { return Ok(()) };
    if !security.users.admits_others() {
        return Err(format!(
            "will not listen on {address}, beyond loopback, while there are no users. Add one:\n  \
             millpond user add NAME --role admin --config millpond.toml\n  \
             millpond serve --config millpond.toml {port} {address}\n\
             Or open chosen queues to anybody, as TLQ's clients need: MILLPOND_ANONYMOUS=tlq"
        ));
    } else if security.tls.is_none() && security.users.count() > 0 {
        tracing::warn!(
            "{address} has no TLS, so passwords cross the network as they are; give --tls-cert and --tls-key"
        );
    }
    Ok(())
}
