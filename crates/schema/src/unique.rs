//! Checks `uniqueItems`: that the items of an array all differ.
//!
//! It keeps only a hash of each item, since their canonical forms would take several times the room
//! of the body. The hash has 128 bits and a random key, so nobody can find two different items that
//! have the same one.

use std::hash::{BuildHasher, RandomState};

use siphasher::sip128::SipHasher13;

use crate::budget::{Budget, Exhausted};
use crate::canonical;
use crate::tree::{Node, Tree};

pub fn are_unique(tree: &Tree, items: &[Node], budget: &mut Budget) -> Result<bool, Exhausted> {
    budget.spend(100 + 120 * items.len())?;
    let random = RandomState::new();
    let hasher = SipHasher13::new_with_keys(random.hash_one(0), random.hash_one(1));
    let mut digests = Digests { tree, hasher, bytes: Vec::new(), budget };
    let mut hashes = Vec::with_capacity(items.len());
    for item in items {
        hashes.push(digests.hash(std::slice::from_ref(item))?);
    }
    hashes.sort_unstable();
    Ok(hashes.windows(2).all(|pair| pair[0] != pair[1]))
}

struct Digests<'a> {
    tree: &'a Tree<'a>,
    hasher: SipHasher13,
    /// A stack of the input bytes of the hashes that are being computed, with the innermost last.
    bytes: Vec<u8>,
    budget: &'a mut Budget,
}

impl Digests<'_> {
    fn hash(&mut self, nodes: &[Node]) -> Result<u128, Exhausted> {
        let start = self.bytes.len();
        nodes.iter().try_for_each(|node| self.write(node))?;
        let hash = self.hasher.hash(&self.bytes[start..]).as_u128();
        self.bytes.truncate(start);
        Ok(hash)
    }

    fn write(&mut self, node: &Node) -> Result<(), Exhausted> {
        canonical::write_head(self.tree, node, &mut self.bytes, usize::MAX, self.budget)?;
        match *node {
            Node::Array(span) => {
                self.budget.spend(20)?;
                self.tree.items(span).iter().try_for_each(|item| self.write(item))
            }
            // Add up the members' hashes. A sum is the same in any order, so they need no sorting.
            Node::Object(span) => {
                let mut sum = 0_u128;
                for member in self.tree.members(span) {
                    self.budget.spend(20)?;
                    sum = sum.wrapping_add(self.hash(member)?);
                }
                self.bytes.extend_from_slice(&sum.to_le_bytes());
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
