//! Turns an `anyOf` or `oneOf` of constants into one look-up. Schemas use that form in place of
//! `enum` to give each value a title, and trying hundreds of branches for each item of an array
//! would spend a body's whole budget.

use crate::rules::{Id, Subschema, Test, Type};

/// Returns a look-up that is equivalent to `test`, if `test` is a choice among constants.
pub fn as_lookup(test: &Test, all: &[Subschema]) -> Option<Test> {
    let (Test::Any(branches) | Test::One(branches)) = test else { return None };
    let mut values: Vec<_> = branches.iter().map(|id| constant(*id, all)).collect::<Option<_>>()?;
    values.sort();
    values.dedup();
    // A value that matches two branches fails a `oneOf`, but would pass a look-up.
    if matches!(test, Test::One(_)) && values.len() < branches.len() {
        return None;
    }
    let longest = values.iter().map(|value| value.len()).max()?;
    Some(Test::Among { values: values.into_iter().map(<[u8]>::to_vec).collect(), longest })
}

/// Returns the canonical form of the one value that a subschema allows, if it asks for nothing
/// else.
fn constant(id: Id, all: &[Subschema]) -> Option<&[u8]> {
    let (last, others) = all[id].rules.split_last()?;
    let Test::Among { values, .. } = &last.test else { return None };
    let [value] = &values[..] else { return None };
    let is_implied = |test: &Test| match test {
        Test::Type(types) => types.iter().any(|wanted| is_surely_of_type(value, *wanted)),
        _ => false,
    };
    others.iter().all(|rule| is_implied(&rule.test)).then_some(value)
}

/// Returns true if a value's canonical bytes show that it has the type `wanted`. A number's bytes
/// end with the highest byte of its exponent. Below 0x80 the exponent is not negative, so the
/// number is an integer.
fn is_surely_of_type(canonical: &[u8], wanted: Type) -> bool {
    matches!(
        (canonical, wanted),
        ([b'n'], Type::Null)
            | ([0 | 1], Type::Boolean)
            | ([b'"', ..], Type::String)
            | ([b'+' | b'-', ..], Type::Number)
            | ([b'+' | b'-', .., 0..0x80], Type::Integer)
    )
}
