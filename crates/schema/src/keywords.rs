//! Translates each JSON Schema keyword into rules, as the schema's draft defines it.

use std::cmp::Ordering;

use millpond_core::check::{cut, quote};
use millpond_core::{Error, Result};
use millpond_drafts::Format;
use referencing::Draft;
use serde_json::{Map, Value, json};

use crate::compiler::{Compiler, Origin, Site, not_a_schema};
use crate::names::Name;
use crate::number::{Divisor, Number};
use crate::rules::{Id, Rule, Subschema, Tag, Test, Type};

const MOST_TAGS: usize = 4;

pub fn read<'r>(compiler: &mut Compiler<'r>, site: &Site<'r>) -> Result<Subschema> {
    let mut reader = Reader { compiler, site, rules: Vec::new() };
    match site.schema {
        Value::Bool(true) => {}
        Value::Bool(false) => reader.add("false", Test::Never, "no value is allowed here")?,
        Value::Object(_) => {
            reader.values()?;
            reader.numbers()?;
            reader.sizes()?;
            reader.strings()?;
            reader.requirements()?;
            reader.properties()?;
            reader.items()?;
            reader.combinations()?;
            reader.unevaluated()?;
        }
        other => return Err(not_a_schema(&format!("{} stands for one", cut(&other.to_string())))),
    }
    Ok(Subschema { tags: reader.tags()?.into(), rules: reader.rules })
}

/// Returns a keyword's value, or `None` if it is absent or the draft ignores it. Up to draft 7,
/// every keyword beside a `$ref` is ignored.
fn keyword<'r>(schema: &'r Value, draft: Draft, name: &str) -> Option<&'r Value> {
    let value = schema.get(name).filter(|_| draft.is_known_keyword(name))?;
    let is_hidden = draft <= Draft::Draft7 && name != "$ref" && schema.get("$ref").is_some();
    (!is_hidden).then_some(value)
}

struct Reader<'c, 'r> {
    compiler: &'c mut Compiler<'r>,
    site: &'c Site<'r>,
    rules: Vec<Rule>,
}

impl<'r> Reader<'_, 'r> {
    fn values(&mut self) -> Result<()> {
        if let Some(value) = self.get("type") {
            let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            let types = names.iter().map(|name| self.type_named(name));
            let types = types.collect::<Option<_>>().ok_or_else(|| malformed("type"))?;
            let names: Vec<_> = names.iter().map(Value::to_string).collect();
            let complaint = format!("the value is not of type {}", names.join(" or "));
            self.add("type", Test::Type(types), &complaint)?;
        }
        if let Some(value) = self.get("const") {
            let complaint = format!("{} was expected", self.compiler.written(value));
            self.among("const", std::slice::from_ref(value), &complaint)?;
        }
        if let Some(values) = self.read("enum", Value::as_array)? {
            let shown: Vec<_> =
                values.iter().take(20).map(|it| self.compiler.written(it)).collect();
            let more = if shown.len() < values.len() { ", …" } else { "" };
            self.among(
                "enum",
                values,
                &format!("the value is not one of {}{more}", shown.join(", ")),
            )?;
        }
        Ok(())
    }

    fn type_named(&self, name: &Value) -> Option<Type> {
        Some(match name.as_str()? {
            "null" => Type::Null,
            "boolean" => Type::Boolean,
            "number" => Type::Number,
            "integer" if self.site.draft == Draft::Draft4 => Type::WrittenInteger,
            "integer" => Type::Integer,
            "string" => Type::String,
            "array" => Type::Array,
            "object" => Type::Object,
            _ => return None,
        })
    }

    fn among(&mut self, name: &'static str, values: &[Value], complaint: &str) -> Result<()> {
        let values = values.iter().map(|value| self.compiler.canonical(value));
        let mut values = values.collect::<Result<Vec<_>>>()?;
        values.sort();
        let longest = values.iter().map(Vec::len).max().unwrap_or(0);
        self.add(name, Test::Among { values, longest }, complaint)
    }

    fn numbers(&mut self) -> Result<()> {
        type Allows = fn(Ordering) -> bool;
        let sides: [(_, _, _, Allows, Allows); 2] = [
            ("minimum", "exclusiveMinimum", "less", Ordering::is_ge, Ordering::is_gt),
            ("maximum", "exclusiveMaximum", "greater", Ordering::is_le, Ordering::is_lt),
        ];
        for (side, exclusive, beyond, inclusive_test, exclusive_test) in sides {
            // In draft 4, `exclusiveMinimum` and `exclusiveMaximum` are flags that make the
            // `minimum` or `maximum` exclusive.
            let limits = match (self.site.draft, self.get(exclusive)) {
                (Draft::Draft4, Some(Value::Bool(true))) => [None, self.number(side)?],
                (Draft::Draft4, _) => [self.number(side)?, None],
                _ => [self.number(side)?, self.number(exclusive)?],
            };
            let tests = [(side, inclusive_test, ""), (exclusive, exclusive_test, " or equal to")];
            for (limit, (name, allows, or_equal)) in limits.into_iter().zip(tests) {
                let Some(limit) = limit else { continue };
                let complaint =
                    format!("the value is {beyond} than{or_equal} the {side} of {limit}");
                self.add(name, Test::Bound { limit, allows }, &complaint)?;
            }
        }
        if let Some(text) = self.number("multipleOf")? {
            // A stored schema may have more digits than a divisor allows. It was accepted as
            // meaning the nearest float, and keeps that meaning.
            let rounded = || {
                let float =
                    self.get("multipleOf").filter(|_| self.compiler.origin == Origin::Stored)?;
                Number::new(&float.to_string()).as_divisor()
            };
            let divisor = Number::new(&text).as_divisor().or_else(rounded).ok_or_else(|| {
                let most = Divisor::MAX_DIGITS;
                Error::invalid(format!(
                    "`multipleOf` has to be above 0, with {most} digits at most"
                ))
            })?;
            let complaint = format!("the value is not a multiple of {text}");
            self.add("multipleOf", Test::MultipleOf(divisor), &complaint)?;
        }
        Ok(())
    }

    fn sizes(&mut self) -> Result<()> {
        let sizes = [
            ("minLength", "maxLength", "characters", Test::Characters as fn(_) -> _),
            ("minItems", "maxItems", "items", Test::ItemCount),
            ("minProperties", "maxProperties", "properties", Test::PropertyCount),
        ];
        for (min, max, parts, test) in sizes {
            if let Some(least) = self.count(min)? {
                let complaint = format!("the value has fewer than {least} {parts}");
                self.add(min, test(least..=u64::MAX), &complaint)?;
            }
            if let Some(most) = self.count(max)? {
                self.add(max, test(0..=most), &format!("the value has more than {most} {parts}"))?;
            }
        }
        Ok(())
    }

    fn strings(&mut self) -> Result<()> {
        if let Some(source) = self.read("pattern", Value::as_str)? {
            let test = Test::Pattern(self.compiler.pattern(source)?);
            self.add("pattern", test, &format!("the value does not match \"{source}\""))?;
        }
        if let Some(format) = self.read("format", Value::as_str)?
            && Format::is_known(self.site.draft, format)
        {
            // Some formats cost more: a `regex` is parsed into a tree, and the labels of a host
            // name may be decoded.
            let cost = match format {
                "regex" => 1000,
                "hostname" | "email" | "idn-email" => 40,
                _ => 10,
            };
            let complaint = format!("the value is not a {}", quote(format));
            self.format("format", &json!({"format": format}), cost, &complaint)?;
        }
        // Only in draft 7 are the content keywords checked. Later drafts make them annotations.
        if self.site.draft != Draft::Draft7 {
            return Ok(());
        }
        let is_json = self.get("contentMediaType").is_some_and(|it| it == "application/json");
        match self.read("contentEncoding", Value::as_str)? {
            Some(encoding) if is_json => {
                let schema =
                    json!({"contentEncoding": encoding, "contentMediaType": "application/json"});
                let complaint = format!("the value is not JSON in {}", quote(encoding));
                // The library parses the JSON into a tree, which can take 100 bytes of memory for
                // each byte.
                self.format("contentEncoding", &schema, 100, &complaint)
            }
            Some(encoding) => {
                let complaint = format!("the value is not in {}", quote(encoding));
                self.format(
                    "contentEncoding",
                    &json!({"contentEncoding": encoding}),
                    10,
                    &complaint,
                )
            }
            None if is_json => {
                self.add("contentMediaType", Test::JsonText, "the value is not JSON")
            }
            None => Ok(()),
        }
    }

    fn format(
        &mut self,
        name: &'static str,
        schema: &Value,
        cost_per_byte: usize,
        complaint: &str,
    ) -> Result<()> {
        let validator = self.compiler.format(self.site.draft, schema)?;
        self.add(name, Test::Format { validator, cost_per_byte }, complaint)
    }

    fn requirements(&mut self) -> Result<()> {
        if let Some(names) = self.read("required", Value::as_array)? {
            self.require(names, None)?;
        }
        for name in ["dependencies", "dependentRequired", "dependentSchemas"] {
            for (property, need) in self.entries(name)? {
                if let Some(names) = need.as_array() {
                    self.require(names, Some(property))?;
                } else {
                    let test =
                        Test::Dependent(Name::new(property), self.compiler.child(self.site, need)?);
                    self.compiler.spend(property.len())?;
                    self.add(name, test, "")?;
                }
            }
        }
        Ok(())
    }

    fn require(&mut self, names: &[Value], if_present: Option<&str>) -> Result<()> {
        for name in names {
            let name = name.as_str().ok_or_else(|| malformed("required"))?;
            self.compiler.spend(name.len() + if_present.map_or(0, str::len))?;
            let test =
                Test::Required { name: Name::new(name), if_present: if_present.map(Name::new) };
            self.add("required", test, &format!("{} is a required property", quote(name)))?;
        }
        Ok(())
    }

    fn properties(&mut self) -> Result<()> {
        let (mut named, mut patterns) = (Vec::new(), Vec::new());
        for (name, schema) in self.entries("properties")? {
            self.compiler.spend(name.len())?;
            named.push((name.clone(), self.compiler.child(self.site, schema)?));
        }
        named.sort();
        for (source, schema) in self.entries("patternProperties")? {
            patterns
                .push((self.compiler.pattern(source)?, self.compiler.child(self.site, schema)?));
        }
        let rest = self.child("additionalProperties")?;
        if rest.is_some() || named.len() + patterns.len() > 0 {
            let test = Test::Properties { named, patterns, rest };
            self.add("additionalProperties", test, "additional properties are not allowed")?;
        }
        if let Some(names) = self.child("propertyNames")? {
            let complaint = "the name of a property is not allowed";
            self.add("propertyNames", Test::PropertyNames(names), complaint)?;
        }
        Ok(())
    }

    fn items(&mut self) -> Result<()> {
        let (first, rest) = match self.get("items") {
            Some(Value::Array(_)) => (self.children("items")?, self.child("additionalItems")?),
            _ => (self.children("prefixItems")?, self.child("items")?),
        };
        if first.is_some() || rest.is_some() {
            self.add("items", Test::Items { first: first.unwrap_or_default(), rest }, "")?;
        }
        if self.read("uniqueItems", Value::as_bool)? == Some(true) {
            self.add("uniqueItems", Test::UniqueItems, "the value has items that are equal")?;
        }
        if let Some(subschema) = self.child("contains")? {
            let least = self.count("minContains")?.unwrap_or(1);
            let most = self.count("maxContains")?;
            let wanted =
                most.map_or(format!("{least} or more"), |most| format!("{least} to {most}"));
            let evaluates = self.site.draft >= Draft::Draft202012;
            let test =
                Test::Contains { subschema, count: least..=most.unwrap_or(u64::MAX), evaluates };
            self.add("contains", test, &format!("{wanted} of the items have to match `contains`"))?;
        }
        Ok(())
    }

    fn combinations(&mut self) -> Result<()> {
        let resolver = &self.site.resolver;
        for name in ["$ref", "$dynamicRef", "$recursiveRef"] {
            let Some(reference) = self.read(name, Value::as_str)? else { continue };
            self.compiler.spend(reference.len())?;
            let found = match name {
                "$ref" => resolver.lookup(reference),
                "$dynamicRef" => resolver.lookup_dynamic_ref(reference),
                _ if self.site.draft == Draft::Draft201909 => resolver.lookup_recursive_ref(),
                _ => continue,
            };
            let target = self.compiler.target(found)?;
            self.add(name, Test::All(vec![target]), "")?;
        }
        let lists = [
            ("allOf", Test::All as fn(_) -> _, ""),
            ("anyOf", Test::Any, "the value matches none of the schemas in `anyOf`"),
            ("oneOf", Test::One, "the value does not match exactly one of the schemas in `oneOf`"),
        ];
        for (name, test, complaint) in lists {
            if let Some(branches) = self.children(name)? {
                self.add(name, test(branches), complaint)?;
            }
        }
        if let Some(schema) = self.child("not")? {
            self.add("not", Test::Not(schema), "the value matches the schema in `not`")?;
        }
        if let Some(condition) = self.child("if")? {
            let then = self.child("then")?;
            let otherwise = self.child("else")?;
            self.add("if", Test::If { condition, then, otherwise }, "")?;
        }
        Ok(())
    }

    fn unevaluated(&mut self) -> Result<()> {
        if let Some(schema) = self.child("unevaluatedItems")? {
            self.add("unevaluatedItems", Test::UnevaluatedItems(schema), "")?;
        }
        if let Some(schema) = self.child("unevaluatedProperties")? {
            let complaint = "unevaluated properties are not allowed";
            self.add("unevaluatedProperties", Test::UnevaluatedProperties(schema), complaint)?;
        }
        Ok(())
    }

    /// Returns the properties whose `const` or `enum` allows just one string.
    fn tags(&mut self) -> Result<Vec<Tag>> {
        let tag = |(name, schema): (&String, &Value)| {
            let draft = self.site.draft.detect(schema);
            let only = keyword(schema, draft, "const").or_else(|| {
                let values = keyword(schema, draft, "enum")?.as_array()?;
                values.first().filter(|_| values.len() == 1)
            });
            Some(Tag { name: Name::new(name), value: only?.as_str()?.into() })
        };
        let tags: Vec<_> = self.entries("properties")?.filter_map(tag).take(MOST_TAGS).collect();
        self.compiler.spend(tags.iter().map(|tag| tag.name.text.len() + tag.value.len()).sum())?;
        Ok(tags)
    }

    fn add(&mut self, keyword: &'static str, test: Test, complaint: &str) -> Result<()> {
        self.compiler.spend(size_of::<Rule>() + complaint.len())?;
        self.rules.push(Rule { test, keyword, complaint: cut(complaint) });
        Ok(())
    }

    fn get(&self, name: &str) -> Option<&'r Value> {
        keyword(self.site.schema, self.site.draft, name)
    }

    /// Returns a keyword's value as `shape` converts it, or an error if it has the wrong type. That
    /// can happen, since a reference can lead to a place that the draft's meta-schema has not
    /// checked.
    fn read<T>(&self, name: &str, shape: impl Fn(&'r Value) -> Option<T>) -> Result<Option<T>> {
        self.get(name).map(|value| shape(value).ok_or_else(|| malformed(name))).transpose()
    }

    fn number(&self, name: &str) -> Result<Option<String>> {
        self.read(name, |value| value.is_number().then(|| self.compiler.written(value)))
    }

    fn count(&self, name: &str) -> Result<Option<u64>> {
        self.read(name, |value| {
            value.as_f64().filter(|count| *count >= 0.0).map(|count| count as u64)
        })
    }

    fn entries(
        &self,
        name: &str,
    ) -> Result<impl Iterator<Item = (&'r String, &'r Value)> + use<'r>> {
        Ok(self.read(name, Value::as_object)?.into_iter().flat_map(Map::iter))
    }

    fn child(&mut self, name: &str) -> Result<Option<Id>> {
        self.get(name).map(|schema| self.compiler.child(self.site, schema)).transpose()
    }

    fn children(&mut self, name: &str) -> Result<Option<Vec<Id>>> {
        let Some(schemas) = self.read(name, Value::as_array)? else { return Ok(None) };
        let ids = schemas.iter().map(|schema| self.compiler.child(self.site, schema));
        ids.collect::<Result<_>>().map(Some)
    }
}

fn malformed(keyword: &str) -> Error {
    not_a_schema(&format!("a `{keyword}` in it has the wrong kind of value"))
}
