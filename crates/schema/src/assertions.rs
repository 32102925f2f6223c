//! Applies the schema tests that have no subschema. Each is charged to the budget in the units of
//! [`super::evaluate`].

use serde::de::IgnoredAny;

use crate::budget::{Budget, Exhausted, search_steps};
use crate::number::Number;
use crate::pattern::Scratch;
use crate::rules::{Test, Type};
use crate::tree::{Node, Tree};
use crate::{canonical, unique};

/// Scratch memory that the tests of one check reuse.
#[derive(Default)]
pub struct Buffers {
    canonical: Vec<u8>,
    pub patterns: Scratch,
}

/// Returns whether `value` passes `test`. If this were inlined, its variables would take room on
/// the stack at every level of the evaluation.
#[inline(never)]
pub fn passes(
    test: &Test,
    tree: &Tree,
    value: &Node,
    buffers: &mut Buffers,
    budget: &mut Budget,
) -> Result<bool, Exhausted> {
    Ok(match (test, *value) {
        (Test::Never, _) => false,
        (Test::Type(types), _) => {
            let digits = if let Node::Number(span) = *value { tree.text(span) } else { "" };
            budget.spend(types.len() * (4 + 2 * digits.len()))?;
            types.iter().any(|wanted| is_of_type(value, digits, *wanted))
        }
        (Test::Among { values, longest }, _) => {
            let form = &mut buffers.canonical;
            form.clear();
            canonical::write(tree, value, form, *longest, budget)?;
            budget.spend(search_steps(values.len()) * (10 + form.len() / 16))?;
            values.binary_search(form).is_ok()
        }
        (Test::Bound { limit, allows }, Node::Number(span)) => {
            let text = tree.text(span);
            budget.spend(20 + 3 * (text.len() + limit.len()))?;
            allows(Number::new(text).compare(Number::new(limit)))
        }
        (Test::MultipleOf(divisor), Node::Number(span)) => {
            let text = tree.text(span);
            budget.spend(20 * (text.len() + divisor.bits()))?;
            Number::new(text).is_multiple_of(divisor)
        }
        (Test::Characters(range), Node::String(span)) => {
            let text = tree.text(span);
            budget.spend(10 + text.len() / 4)?;
            range.contains(&(text.chars().count() as u64))
        }
        (Test::ItemCount(range), Node::Array(span)) => {
            range.contains(&(tree.items(span).len() as u64))
        }
        (Test::PropertyCount(range), Node::Object(span)) => {
            range.contains(&(tree.members(span).len() as u64))
        }
        (Test::Pattern(pattern), Node::String(span)) => {
            pattern.is_match(tree.text(span), &mut buffers.patterns, budget)?
        }
        (Test::Format { validator, cost_per_byte }, Node::String(span)) => {
            let text = tree.text(span);
            budget.spend((10 + text.len()) * cost_per_byte)?;
            validator.matches(text)
        }
        (Test::JsonText, Node::String(span)) => {
            let text = tree.text(span);
            budget.spend(100 + 10 * text.len())?;
            serde_json::from_str::<IgnoredAny>(text).is_ok()
        }
        (Test::UniqueItems, Node::Array(span)) => {
            unique::are_unique(tree, tree.items(span), budget)?
        }
        (Test::Required { name, if_present }, Node::Object(_)) => match if_present {
            Some(other) if tree.property(value, other, budget)?.is_none() => true,
            _ => tree.property(value, name, budget)?.is_some(),
        },
        _ => true,
    })
}

/// Returns whether `value` has the type `wanted`. `digits` is the value's text, if it is a number.
fn is_of_type(value: &Node, digits: &str, wanted: Type) -> bool {
    match (value, wanted) {
        (Node::Number(_), Type::Integer | Type::WrittenInteger) => {
            !digits.bytes().any(|byte| matches!(byte, b'.' | b'e' | b'E'))
                || wanted == Type::Integer && Number::new(digits).is_integer()
        }
        (Node::Null, Type::Null)
        | (Node::Bool(_), Type::Boolean)
        | (Node::Number(_), Type::Number)
        | (Node::String(_), Type::String)
        | (Node::Array(_), Type::Array)
        | (Node::Object(_), Type::Object) => true,
        _ => false,
    }
}
