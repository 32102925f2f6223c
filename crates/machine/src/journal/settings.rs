//! Encodes and decodes a queue's settings, with a tagged field for each.
//!
//! Every setting is written, so a change of a default leaves stored queues as they are.

use std::collections::BTreeMap;
use std::time::Duration;

use millpond_core::check::MAX_COUNT;
use millpond_core::internal::*;
use millpond_core::time::millis;
use millpond_core::{Limit, Rate, Settings};

use super::fields::{Decoded, Malformed, Reader, Writer};

const LEASE: u8 = 1;
const TIMEOUT: u8 = 2;
const MAX_ATTEMPTS: u8 = 3;
const BACKOFF: u8 = 4;
const DEDUPE_WINDOW: u8 = 5;
const KEEP_FINISHED: u8 = 6;
const KEEP_DEAD: u8 = 7;
const MAX_MESSAGES: u8 = 8;
const CONCURRENCY: u8 = 9;
const KEY_CONCURRENCY: u8 = 10;
const RATE: u8 = 11;
const KEY_RATE: u8 = 12;
const SCHEMA: u8 = 13;
const LABELS: u8 = 14;

impl Writer<'_> {
    pub(crate) fn settings(&mut self, settings: &Settings) {
        // This names every setting, so that a new one cannot be forgotten here.
        let Settings {
            lease,
            timeout,
            max_attempts,
            backoff,
            dedupe_window,
            keep_finished,
            keep_dead,
            max_messages,
            concurrency,
            key_concurrency,
            rate,
            key_rate,
            schema,
            labels,
            ..
        } = settings;
        self.field(LEASE, |out| out.length_limit(*lease))
            .field(TIMEOUT, |out| out.length_limit(*timeout))
            .field(MAX_ATTEMPTS, |out| _ = out.limit(Some(*max_attempts), u64::from))
            .field(BACKOFF, |out| _ = out.number(millis(backoff.min)).number(millis(backoff.max)))
            .field(DEDUPE_WINDOW, |out| _ = out.number(millis(*dedupe_window)))
            .field(KEEP_FINISHED, |out| out.length_limit(*keep_finished))
            .field(KEEP_DEAD, |out| out.length_limit(*keep_dead))
            .field(MAX_MESSAGES, |out| out.count_limit(*max_messages))
            .field(CONCURRENCY, |out| out.count_limit(*concurrency))
            .field(KEY_CONCURRENCY, |out| out.count_limit(*key_concurrency))
            .field(RATE, |out| out.rate(*rate))
            .field(KEY_RATE, |out| out.rate(*key_rate))
            .field(SCHEMA, |out| _ = out.text(schema.as_deref().unwrap_or_default()))
            .field(LABELS, |out| {
                for (name, value) in labels {
                    out.text(name).text(value);
                }
            })
            .end_fields();
    }

    fn length_limit(&mut self, limit: Limit<Duration>) {
        self.limit(Some(limit), millis);
    }

    fn count_limit(&mut self, limit: Limit<u64>) {
        self.limit(Some(limit), |count| count.min(MAX_COUNT));
    }

    fn rate(&mut self, rate: Limit<Rate>) {
        if let Limit::Finite(Rate { limit, per, .. }) = rate {
            self.number(limit.min(MAX_COUNT)).number(millis(per));
        }
    }
}

impl Reader<'_> {
    /// Reads a queue's settings. A queue that was stored before a setting existed gets that
    /// setting's default.
    pub(crate) fn settings(&mut self) -> Decoded<Settings> {
        let mut settings = Settings::default();
        self.fields(|tag, mut value| {
            match tag {
                LEASE => settings.lease = value.length_limit()?,
                TIMEOUT => settings.timeout = value.length_limit()?,
                MAX_ATTEMPTS => {
                    settings.max_attempts =
                        value.limit(|attempts| attempts as u32)?.ok_or(Malformed)?
                }
                BACKOFF => {
                    settings.backoff =
                        BackoffFields { min: value.length()?, max: value.length()? }.build()
                }
                DEDUPE_WINDOW => settings.dedupe_window = value.length()?,
                KEEP_FINISHED => settings.keep_finished = value.length_limit()?,
                KEEP_DEAD => settings.keep_dead = value.length_limit()?,
                MAX_MESSAGES => settings.max_messages = value.count_limit()?,
                CONCURRENCY => settings.concurrency = value.count_limit()?,
                KEY_CONCURRENCY => settings.key_concurrency = value.count_limit()?,
                RATE => settings.rate = value.rate()?,
                KEY_RATE => settings.key_rate = value.rate()?,
                SCHEMA => settings.schema = value.optional_text()?.map(Into::into),
                LABELS => settings.labels = value.labels()?,
                _ => return Err(Malformed),
            }
            Ok(())
        })?;
        Ok(settings)
    }

    fn length(&mut self) -> Decoded<Duration> {
        self.number().map(Duration::from_millis)
    }

    fn length_limit(&mut self) -> Decoded<Limit<Duration>> {
        self.limit(Duration::from_millis)?.ok_or(Malformed)
    }

    fn count_limit(&mut self) -> Decoded<Limit<u64>> {
        self.limit(|count| count)?.ok_or(Malformed)
    }

    fn rate(&mut self) -> Decoded<Limit<Rate>> {
        Ok(match self.0 {
            [] => Limit::Unlimited,
            _ => Limit::Finite(Rate::new(self.number()?, self.length()?)),
        })
    }

    fn labels(&mut self) -> Decoded<BTreeMap<String, String>> {
        let mut labels = BTreeMap::new();
        while !self.0.is_empty() {
            labels.insert(self.text()?.into(), self.text()?.into());
        }
        Ok(labels)
    }
}
