//! Turns the parameters of the Query protocol into the JSON that the same request would have.
//!
//! The Query protocol spells a path through that JSON as one name, such as
//! `SendMessageBatchRequestEntry.2.MessageAttribute.1.Name`. Lists and maps are numbered from 1, and
//! their names are singular.

use std::collections::BTreeMap;

use millpond_core::check::quote;
use percent_encoding::percent_decode;
use serde_json::{Map, Value};

/// The most parameters in a request. A full batch with all its attributes has under 500.
pub const MOST_PARAMETERS: usize = 2000;
/// The most parts that a known parameter's name has. Deeper ones are unknown, and so are ignored.
const DEEPEST: usize = 6;

/// Each list's name in the Query protocol, and in JSON.
const LISTS: [(&str, &str); 9] = [
    ("AttributeName", "AttributeNames"),
    ("MessageAttributeName", "MessageAttributeNames"),
    ("MessageSystemAttributeName", "MessageSystemAttributeNames"),
    ("TagKey", "TagKeys"),
    ("AWSAccountId", "AWSAccountIds"),
    ("ActionName", "Actions"),
    ("SendMessageBatchRequestEntry", "Entries"),
    ("DeleteMessageBatchRequestEntry", "Entries"),
    ("ChangeMessageVisibilityBatchRequestEntry", "Entries"),
];
/// Each map's name in the Query protocol and in JSON, and what its entries call their keys.
const MAPS: [(&str, &str, &str); 4] = [
    ("Attribute", "Attributes", "Name"),
    ("Tag", "Tags", "Key"),
    ("MessageAttribute", "MessageAttributes", "Name"),
    ("MessageSystemAttribute", "MessageSystemAttributes", "Name"),
];

/// The parameters whose names begin with the same parts.
#[derive(Default)]
struct Node {
    value: Option<String>,
    children: BTreeMap<String, Node>,
}

/// Returns the names and values of a form or of a URL's query. Unlike a library's parser, it refuses
/// bytes that are not UTF-8, and does not replace them, which would change a message.
pub fn pairs(form: &[u8]) -> impl Iterator<Item = Result<(String, String), String>> {
    form.split(|byte| *byte == b'&').filter(|pair| !pair.is_empty()).map(|pair| {
        let mut halves = pair.splitn(2, |byte| *byte == b'=').map(|half| {
            let spaced: Vec<_> =
                half.iter().map(|it| if *it == b'+' { b' ' } else { *it }).collect();
            String::from_utf8(percent_decode(&spaced).collect())
                .map_err(|_| "a parameter is not UTF-8; encode binary data as base64".to_owned())
        });
        let mut next = || halves.next().unwrap_or(Ok(String::new()));
        Ok((next()?, next()?))
    })
}

pub fn too_many_parameters() -> String {
    format!("a request takes at most {MOST_PARAMETERS} parameters; send fewer at a time")
}

/// Returns the JSON for the parameters of some forms, or what is wrong with them.
pub fn parse(forms: &[&[u8]]) -> Result<Value, String> {
    let mut root = Node::default();
    for (count, pair) in forms.iter().flat_map(|form| pairs(form)).enumerate() {
        if count == MOST_PARAMETERS {
            return Err(too_many_parameters());
        }
        let (name, value) = pair?;
        let parts = name.splitn(DEEPEST + 1, '.');
        let node =
            parts.fold(&mut root, |node, part| node.children.entry(part.into()).or_default());
        if node.value.replace(value).is_some() {
            return Err(format!("{} is given twice; give it once", quote(&name)));
        }
    }
    root.into_object().map(Value::Object)
}

fn is_plural(name: &str) -> bool {
    LISTS.iter().any(|list| list.1 == name) || MAPS.iter().any(|map| map.1 == name)
}

impl Node {
    fn into_json(mut self) -> Result<Value, String> {
        match self.value.take() {
            Some(text) => Ok(text.into()),
            None => self.into_object().map(Value::Object),
        }
    }

    fn into_object(self) -> Result<Map<String, Value>, String> {
        let mut object = Map::new();
        for (name, node) in self.children {
            if let Some((_, plural)) = LISTS.into_iter().find(|list| list.0 == name) {
                let items = node.into_items().map(Self::into_json);
                object.insert(plural.into(), items.collect::<Result<_, _>>()?);
            } else if let Some((_, plural, key)) = MAPS.into_iter().find(|map| map.0 == name) {
                object.insert(plural.into(), node.into_map(&name, key)?.into());
            } else if node.value.as_deref() != Some("") || !is_plural(&name) {
                // An SDK writes an empty list as its plural name with an empty value, which is left out.
                object.insert(name, node.into_json()?);
            }
        }
        Ok(object)
    }

    /// Returns the items of a list or the entries of a map, in the order of their numbers. A single
    /// one can do without a number.
    fn into_items(mut self) -> impl Iterator<Item = Self> {
        let numbered = self.children.extract_if(.., |name, _| name.parse::<u32>().is_ok());
        let mut items: Vec<_> = numbered.collect();
        items.sort_by_key(|(number, _)| number.parse::<u32>().ok());
        self.value.take_if(|value| value.is_empty());
        let single = (self.value.is_some() || !self.children.is_empty()).then_some(self);
        single.into_iter().chain(items.into_iter().map(|(_, item)| item))
    }

    fn into_map(self, name: &str, key_name: &str) -> Result<Map<String, Value>, String> {
        let mut map = Map::new();
        for mut entry in self.into_items() {
            let key = entry.children.remove(key_name).and_then(|key| key.value);
            let key = key.ok_or_else(|| format!("each `{name}` needs a `{key_name}`"))?;
            let value = entry.children.remove("Value");
            let value = value.ok_or_else(|| format!("`{name}` {} needs a `Value`", quote(&key)))?;
            if map.contains_key(&key) {
                return Err(format!("`{name}` {} is given twice; give it once", quote(&key)));
            }
            map.insert(key, value.into_json()?);
        }
        Ok(map)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn lists_and_maps_are_read_in_the_order_of_their_numbers() {
        let form =
            b"AttributeName.10=c&AttributeName.2=b&AttributeName=a&Tag.Key=k&Tag.Value=&TagKeys=\
            &SendMessageBatchRequestEntry.1.MessageAttribute.1.Name=n+%C3%A9\
            &SendMessageBatchRequestEntry.1.MessageAttribute.1.Value.DataType=String";
        let entry = json!({"MessageAttributes": {"n é": {"DataType": "String"}}});
        let expected = json!({"Action": "A", "AttributeNames": ["a", "b", "c"], "Tags": {"k": ""}, "Entries": [entry]});
        assert_eq!(parse(&[b"Action=A", form]), Ok(expected));
    }

    #[test]
    fn what_could_be_read_in_two_ways_is_refused() {
        for (form, fault) in [
            ("a=1&a=2", "twice"),
            ("Tag.1.Key=k&Tag.1.Value=1&Tag.2.Key=k&Tag.2.Value=2", "twice"),
            ("Attribute.1.Value=1", "needs a `Name`"),
            ("MessageBody=%FF", "not UTF-8"),
        ] {
            assert!(parse(&[form.as_bytes()]).unwrap_err().contains(fault), "{form}");
        }
    }
}
