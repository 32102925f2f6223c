//! Encodes and decodes a queue's settings, with a tagged field for each.
//!
//! Every setting is written, so a change of a default leaves stored queues as they are.

use std::collections::BTreeMap;
use std::time::Duration;

use millpond_core::check::MAX_COUNT;
use millpond_core::internal::*;
use millpond_core::time::millis;
use millpond_core::{Limit, Rate, SettingField, SettingValue, Settings};

use super::fields::{Decoded, Malformed, Reader, Writer};

impl Writer<'_> {
    pub(crate) fn settings(&mut self, settings: &Settings) {
        for SettingField { tag, value, .. } in settings.clone().fields() {
            self.field(tag, |out| out.setting(value));
        }
        self.end_fields();
    }

    fn setting(&mut self, value: SettingValue) {
        match value {
            SettingValue::Duration(length) => _ = self.number(millis(*length)),
            SettingValue::DurationLimit(most) => _ = self.limit(Some(*most), millis),
            SettingValue::AttemptLimit(most) => _ = self.limit(Some(*most), u64::from),
            SettingValue::CountLimit(most) => _ = self.limit(Some(*most), |n| n.min(MAX_COUNT)),
            SettingValue::RateLimit(rate) => self.rate(*rate),
            SettingValue::Backoff(wait) => {
                _ = self.number(millis(wait.min)).number(millis(wait.max))
            }
            SettingValue::Name(name) => _ = self.text(name.as_deref().unwrap_or_default()),
            SettingValue::Pairs(pairs) => {
                for (name, value) in pairs {
                    self.text(name).text(value);
                }
            }
        }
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
        let mut known = settings.fields();
        self.fields(|tag, mut stored| {
            let field = known.iter_mut().find(|field| field.tag == tag).ok_or(Malformed)?;
            stored.setting(&mut field.value)
        })?;
        Ok(settings)
    }

    fn setting(&mut self, value: &mut SettingValue) -> Decoded<()> {
        match value {
            SettingValue::Duration(length) => **length = self.length()?,
            SettingValue::DurationLimit(most) => {
                **most = self.given_limit(Duration::from_millis)?
            }
            SettingValue::AttemptLimit(most) => **most = self.given_limit(|count| count as u32)?,
            SettingValue::CountLimit(most) => **most = self.given_limit(|count| count)?,
            SettingValue::RateLimit(rate) => **rate = self.rate()?,
            SettingValue::Backoff(wait) => {
                wait.min = self.length()?;
                wait.max = self.length()?;
            }
            SettingValue::Name(name) => **name = self.optional_text()?.map(Into::into),
            SettingValue::Pairs(pairs) => **pairs = self.labels()?,
        }
        Ok(())
    }

    fn length(&mut self) -> Decoded<Duration> {
        self.number().map(Duration::from_millis)
    }

    fn given_limit<T>(&mut self, convert: fn(u64) -> T) -> Decoded<Limit<T>> {
        self.limit(convert)?.ok_or(Malformed)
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
