//! An index of an object's members, which finds one by its name and gives equal objects the same
//! order.
//!
//! Sorting a large object by its names would miss the processor's cache at each step. So the index
//! is sorted by hashes, and compares names only if those are equal.

use siphasher::sip::SipHasher13;

/// A property name that a schema looks for, with its hash.
#[derive(Clone, PartialEq)]
pub struct Name {
    hash: u32,
    pub text: String,
}

/// One member in an object's index. The entries are sorted by hash, and then by name.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    hash: u32,
    place: u32,
}

impl Name {
    pub fn new(text: &str) -> Self {
        Self { hash: hash(text), text: text.into() }
    }

    /// Returns the position of the member that has this name.
    pub fn find<'a>(&self, index: &[Entry], name_at: impl Fn(usize) -> &'a str) -> Option<usize> {
        let found = index.binary_search_by(|entry| {
            entry.hash.cmp(&self.hash).then_with(|| name_at(entry.place()).cmp(&self.text))
        });
        found.ok().map(|at| index[at].place())
    }
}

impl Entry {
    pub fn place(self) -> usize {
        self.place as usize
    }
}

/// Fills and sorts `index`, which has one entry for each member. Returns the positions of the
/// members whose name comes again later in the object.
pub fn fill<'a>(index: &mut [Entry], name_at: impl Fn(usize) -> &'a str) -> Vec<u32> {
    for (entry, place) in index.iter_mut().zip(0..) {
        *entry = Entry { hash: hash(name_at(place as usize)), place };
    }
    index.sort_unstable_by_key(|entry| u64::from(entry.hash) << 32 | u64::from(entry.place));
    let name = |entry: &Entry| name_at(entry.place());
    let mut repeated = Vec::new();
    for same_hash in
        index.chunk_by_mut(|a, b| a.hash == b.hash).filter(|same_hash| same_hash.len() > 1)
    {
        same_hash.sort_by_key(name);
        let twins = same_hash.windows(2).filter(|pair| name(&pair[0]) == name(&pair[1]));
        repeated.extend(twins.map(|pair| pair[0].place));
    }
    repeated
}

/// Hashes a name with a fixed key, so that a body costs the same work on every machine. Names that
/// collide only take longer to sort.
fn hash(name: &str) -> u32 {
    SipHasher13::new().hash(name.as_bytes()) as u32
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn names_with_the_same_hash_are_told_apart() {
        let mut seen = HashMap::new();
        let mut names = (0..).map(|number: u32| number.to_string());
        let twins = names.find_map(|name| Some([seen.insert(hash(&name), name.clone())?, name]));
        let [one, other] = twins.unwrap();

        let members = [&one, &other, &one];
        let mut index = [Entry::default(); 3];
        assert_eq!(fill(&mut index, |at| members[at]), [0]);
        let members = [&other, &one];
        let index = &mut index[..2];
        assert!(fill(index, |at| members[at]).is_empty());
        let find = |name, index: &[Entry]| Name::new(name).find(index, |at| members[at]);
        assert_eq!([find(&other, index), find(&one, index)], [Some(0), Some(1)]);
        fill(&mut index[..1], |at| members[at]);
        assert_eq!(find(&one, &index[..1]), None);
    }
}
