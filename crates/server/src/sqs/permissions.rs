//! The actions that edit a queue's `Policy`. That is only stored: users' roles decide who may do what.

use millpond::Settings;
use millpond_core::check::quote;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Call;
use super::parameters::{is_plain_name, missing, required};
use super::queue_attributes::{labelled, warn_of_no_effect};
use super::refusal::{Answer, invalid};
use super::reply::Reply;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Input {
    queue_url: Option<String>,
    label: Option<String>,
    #[serde(rename = "AWSAccountIds")]
    accounts: Option<Vec<String>>,
    actions: Option<Vec<String>>,
}

impl Call<'_> {
    pub(super) async fn add_permission(&self) -> Answer<Reply> {
        let input: Input = self.read()?;
        let queue = self.queue(input.queue_url.as_deref())?;
        let label = required("Label", input.label)?;
        if !is_plain_name(&label) {
            let rule = "use 1 to 80 letters, digits, hyphens and underscores";
            return Err(invalid(format!("`Label` is {}; {rule}", quote(&label))));
        }
        let accounts =
            listed("AWSAccountIds", input.accounts, |id| format!("arn:aws:iam::{id}:root"))?;
        let actions = listed("Actions", input.actions, |action| format!("SQS:{action}"))?;
        let new = json!({
            "Sid": label, "Effect": "Allow", "Principal": {"AWS": accounts}, "Action": actions,
            "Resource": self.addresses.arn(&queue),
        });
        let added = self.edit_statements(&queue, |statements| {
            if statements.iter().any(|statement| statement["Sid"] == label) {
                return Err(invalid(format!(
                    "there is a permission {label:?} already; remove it first"
                )));
            }
            statements.push(new.clone());
            Ok(())
        });
        added.await.inspect(|_| warn_of_no_effect(&queue, "Policy"))
    }

    pub(super) async fn remove_permission(&self) -> Answer<Reply> {
        let input: Input = self.read()?;
        let queue = self.queue(input.queue_url.as_deref())?;
        let label = required("Label", input.label)?;
        let removed = self.edit_statements(&queue, |statements| {
            let found = statements.iter().position(|statement| statement["Sid"] == label);
            let at = found
                .ok_or_else(|| invalid(format!("there is no permission {}", quote(&label))))?;
            statements.remove(at);
            Ok(())
        });
        removed.await
    }

    /// Edits the statements of a queue's `Policy`. A policy that is left with none is removed.
    async fn edit_statements(
        &self,
        queue: &str,
        edit: impl Fn(&mut Vec<Value>) -> Answer<()>,
    ) -> Answer<Reply> {
        let edited = |settings: &Settings| {
            let mut policy: Map<_, _> =
                serde_json::from_str(labelled(settings, "Policy")).unwrap_or_default();
            let mut statements = match policy.remove("Statement") {
                Some(Value::Array(all)) => all,
                single => single.into_iter().collect(),
            };
            edit(&mut statements)?;
            if statements.is_empty() {
                return Answer::Ok(String::new());
            }
            policy.entry("Version").or_insert("2008-10-17".into());
            policy.insert("Statement".into(), statements.into());
            Ok(Value::from(policy).to_string())
        };
        self.amend(queue, |draft, settings| draft.set("Policy", &edited(settings)?)).await
    }
}

/// Returns a required list as a policy has it, in which a single item stands without brackets.
fn listed(name: &str, given: Option<Vec<String>>, spell: fn(&str) -> String) -> Answer<Value> {
    match &given.unwrap_or_default()[..] {
        [] => Err(missing(name)),
        [single] => Ok(spell(single).into()),
        all => Ok(all.iter().map(|item| spell(item)).collect()),
    }
}
