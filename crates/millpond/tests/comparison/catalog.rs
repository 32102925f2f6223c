//! The random calls on a schedule and on a schema.

use millpond::*;

use crate::history::{History, Step, said};

/// A body is a count of the messages before it, so these schemas take some bodies and refuse others.
const SCHEMAS: [&str; 4] =
    [r#"{"type":"integer"}"#, r#"{"multipleOf":2}"#, r#"{"maximum":9}"#, r#"{"type":7}"#];

impl History {
    pub async fn call_on_schedule(&mut self) -> Step {
        let broker = self.broker.clone();
        let name = self.name.clone();
        self.has_called_on_schedule = true;
        match self.random.u8(..12) {
            0..4 => {
                let schedule = self.schedule();
                said(format!("set {schedule:?}"), broker.set_schedule(&name, schedule).await)
            }
            4 => said("pause_schedule", broker.pause_schedule(&name).await),
            5..7 => said("resume_schedule", broker.resume_schedule(&name).await),
            7 => said("delete_schedule", broker.delete_schedule(&name).await),
            8 | 9 if self.has_ties => said("run_schedule", broker.run_schedule(&name).await),
            _ => said("schedule", broker.schedule(&name).await),
        }
    }

    fn schedule(&mut self) -> NewSchedule {
        let timing = Timing::cron(self.pick(&["* * * * * *", "* * * * * *", "*/2 * * * * *"]));
        let queue = self.pick(&self.queues.clone());
        let message = NewMessage::new(self.pick(&["0", "1"])).priority(self.random.u32(..2));
        let message = if self.one_in(3) { message.key("k") } else { message };
        let schedule = NewSchedule::new(timing, &queue, message);
        let skips = self.has_ties && self.one_in(2);
        let schedule = if skips { schedule.overlap(Overlap::Skip) } else { schedule };
        if self.one_in(3) { schedule.max_runs(1) } else { schedule }
    }

    pub async fn call_on_schema(&mut self) -> Step {
        let broker = self.broker.clone();
        let name = self.name.clone();
        let version = name.clone() + self.pick(&["", "@1", "@2"]);
        match self.random.u8(..10) {
            0..4 => {
                let json = self.pick(&SCHEMAS);
                said(format!("register {json}"), broker.register_schema(&name, json).await)
            }
            4..8 => {
                let queue = self.pick(&self.queues.clone());
                let schema = (!self.one_in(4)).then_some(&*version);
                let configured = broker.configure(&queue, SettingsChange::new().schema(schema));
                said(format!("configure {queue} with {schema:?}"), configured.await)
            }
            8 => said("delete_schema", broker.delete_schema(&name).await),
            _ => said(format!("schema {version}"), broker.schema(&version).await),
        }
    }
}
