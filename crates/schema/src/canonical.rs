//! Writes a JSON value's canonical form: bytes that are equal exactly when the values are equal.

use crate::budget::{Budget, Exhausted};
use crate::number::Number;
use crate::tree::{Node, Tree};

/// The length of a canonical form past which each further node costs more. The nodes of so large a
/// value lie too far apart to be in the processor's cache.
const NEAR_BYTES: usize = 16 << 10;

/// Returns the canonical form of part of a schema. Schemas are small, so this needs no budget.
pub fn of(tree: &Tree, node: &Node) -> Vec<u8> {
    let mut out = Vec::new();
    write(tree, node, &mut out, usize::MAX, &mut Budget::new(u64::MAX))
        .expect("the budget has no end");
    out
}

/// Returns the canonical form of a JSON text, or why the text is not JSON.
pub fn of_json(json: &str) -> Result<Vec<u8>, String> {
    Tree::parse(json.as_bytes()).map(|tree| of(&tree, tree.root()))
}

/// Appends the canonical form of `node` to `out`, and stops once `out` is longer than `most`.
pub fn write(
    tree: &Tree,
    node: &Node,
    out: &mut Vec<u8>,
    most: usize,
    budget: &mut Budget,
) -> Result<(), Exhausted> {
    budget.spend(if out.len() > NEAR_BYTES { 100 } else { 0 })?;
    write_head(tree, node, out, most, budget)?;
    let (items, members) = match *node {
        Node::Array(span) => (tree.items(span), None),
        Node::Object(span) => (&[][..], Some(tree.sorted_members(span))),
        _ => return Ok(()),
    };
    for child in items.iter().chain(members.into_iter().flatten().flatten()) {
        if out.len() > most {
            break;
        }
        write(tree, child, out, most, budget)?;
    }
    Ok(())
}

/// Appends the canonical form of `node` without its children, and with no more than `most` bytes of
/// a string.
pub fn write_head(
    tree: &Tree,
    node: &Node,
    out: &mut Vec<u8>,
    most: usize,
    budget: &mut Budget,
) -> Result<(), Exhausted> {
    let mut open = |kind: u8, length: usize| {
        out.push(kind);
        out.extend_from_slice(&(length as u32).to_le_bytes());
    };
    budget.spend(20)?;
    match *node {
        Node::Null => out.push(b'n'),
        Node::Bool(truth) => out.push(u8::from(truth)),
        Node::Number(span) => {
            let text = tree.text(span);
            budget.spend(20 + 3 * text.len())?;
            Number::new(text).write_canonical(out);
        }
        Node::String(span) => {
            let text = tree.text(span).as_bytes();
            open(b'"', text.len());
            let needed = &text[..text.len().min(most)];
            budget.spend(2 * needed.len())?;
            out.extend_from_slice(needed);
        }
        Node::Array(span) => open(b'[', tree.items(span).len()),
        Node::Object(span) => open(b'{', tree.members(span).len()),
    }
    Ok(())
}
