//! Generates schemas and bodies, either at random or to be costly to check. `bench/schema-costs`
//! uses them too.

use fastrand::Rng;
use serde_json::{Map, Value, json};

const NAMES: [&str; 4] = ["a", "b", "ab", "é"];
const PATTERNS: [&str; 6] = ["^a", "b$", "^(a|é)+$", "^(?!a$)", "(?<=a)b", "^.$"];
const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
const DEFINITIONS: usize = 3;

/// Returns a random schema. With `may_loop`, a reference can lead back to itself on the same value,
/// which the drafts leave undefined.
pub fn schema(random: &mut Rng, may_loop: bool) -> Value {
    let draft =
        ["http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2020-12/schema"];
    let is_old = random.u8(..4) == 0;
    let mut maker = Maker { random, may_loop, is_old };
    let definitions: Map<_, _> =
        (0..DEFINITIONS).map(|n| (n.to_string(), maker.subschema(3, n + 1))).collect();
    json!({"$schema": draft[usize::from(!is_old)], "definitions": definitions, "allOf": [maker.subschema(2, 0)]})
}

struct Maker<'a> {
    random: &'a mut Rng,
    may_loop: bool,
    is_old: bool,
}

impl Maker<'_> {
    /// Returns a random subschema. To avoid loops, it refers only to the definitions from `first`
    /// on, except where it applies to a child of the value.
    fn subschema(&mut self, levels: u32, first: usize) -> Value {
        let first = if self.may_loop { 0 } else { first };
        if first < DEFINITIONS && self.random.u8(..if levels == 0 { 2 } else { 8 }) == 0 {
            return json!({"$ref": format!("#/definitions/{}", self.random.usize(first..DEFINITIONS))});
        } else if self.random.u8(..12) == 0 {
            return self.random.bool().into();
        }
        let keywords = (0..self.random.u8(1..=3)).map(|_| match levels {
            1.. if self.random.u8(..4) > 0 => self.applicator(levels - 1, first),
            _ => self.assertion(),
        });
        keywords.flat_map(|part| part.as_object().cloned()).flatten().collect::<Map<_, _>>().into()
    }

    fn applicator(&mut self, levels: u32, first: usize) -> Value {
        let name = pick(self.random, &NAMES);
        let pattern = pick(self.random, &PATTERNS);
        let kind = self.random.u8(..16);
        let count = self.random.usize(1..=3);
        let is_old = self.is_old;
        let first = if kind < 7 { first } else { 0 };
        let mut sub = || self.subschema(levels, first);
        match kind {
            0 => json!({"allOf": (0..count).map(|_| sub()).collect::<Value>()}),
            1 | 2 => json!({"anyOf": (0..count).map(|_| sub()).collect::<Value>()}),
            3 => json!({"oneOf": (0..count).map(|_| sub()).collect::<Value>()}),
            4 => json!({"not": sub()}),
            5 => json!({"if": sub(), "then": sub(), "else": sub()}),
            6 => json!({if is_old { "dependencies" } else { "dependentSchemas" }: {name: sub()}}),
            7 => json!({"properties": {"a": {"const": name}, "b": sub()}}),
            8 => json!({"properties": {name: sub()}, "additionalProperties": sub()}),
            9 => json!({"patternProperties": {pattern: sub()}}),
            10 => json!({"propertyNames": sub(), "items": sub()}),
            11 if is_old => json!({"items": [sub()], "additionalItems": sub()}),
            11 => json!({"prefixItems": [sub()]}),
            12 => json!({"contains": sub(), "maxContains": count}),
            13 => json!({"unevaluatedItems": sub()}),
            _ => json!({"unevaluatedProperties": sub()}),
        }
    }

    fn assertion(&mut self) -> Value {
        let random = &mut *self.random;
        let count = random.u8(..3);
        match random.u8(..12) {
            0 | 1 => json!({"type": pick(random, &TYPES)}),
            2 => json!({"const": body(random, 1)}),
            3 => json!({"enum": [body(random, 0), "other"]}),
            4 => {
                json!({pick(random, &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): count})
            }
            5 => json!({"multipleOf": pick(random, &[0.5, 2.0, 1.5])}),
            6 => json!({pick(random, &["minLength", "minItems", "minProperties"]): count}),
            7 => json!({pick(random, &["maxLength", "maxItems", "maxProperties"]): count}),
            8 => json!({"pattern": pick(random, &PATTERNS)}),
            9 => json!({"uniqueItems": true}),
            10 => json!({"dependentRequired": {"a": ["b"]}}),
            _ => json!({"required": [pick(random, &NAMES)]}),
        }
    }
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

pub fn body(random: &mut Rng, levels: u32) -> Value {
    let count = random.u8(..4);
    match random.u8(..if levels == 0 { 5 } else { 11 }) {
        0 => pick(random, &[None, Some(true), Some(false)]).into(),
        1 => (i32::from(count) - 1).into(),
        2 => (f64::from(count) / 2.0).into(),
        3 | 4 => pick(random, &NAMES).into(),
        5..8 => (0..count).map(|_| body(random, levels - 1)).collect(),
        _ => (0..count).map(|_| (pick(random, &NAMES), body(random, levels - 1))).collect(),
    }
}

pub fn deep_body(random: &mut Rng, levels: u32) -> Value {
    (0..levels).fold(body(random, 2), |inner, _| match random.bool() {
        true => Value::Array(vec![inner, body(random, 1)]),
        false => [("a", pick(random, &NAMES).into()), (pick(random, &NAMES[1..]), inner)]
            .into_iter()
            .collect(),
    })
}

/// Returns a named case for each kind of step in a check: a schema, and a body of about `bytes`,
/// that take as many of those steps as they can.
pub fn costly(bytes: usize) -> Vec<(&'static str, Value, String)> {
    let list =
        |item: &str| format!("[{}{item}]", format!("{item},").repeat(bytes / (item.len() + 1)));
    let many = |one: Value| json!({"allOf": vec![one; 1000]});
    let each = |one: Value| json!({"items": many(one)});
    let mut random = Rng::with_seed(0);
    let text =
        json!((0..bytes).map(|_| pick(&mut random, &['a', 'b'])).collect::<String>()).to_string();
    let mut object_of = |prefix: &str, bytes: usize| {
        let count = bytes / (10 + prefix.len());
        let mut names: Vec<_> = (0..count).map(|n| format!("\"{prefix}{n:x}\":0")).collect();
        random.shuffle(&mut names);
        format!("{{{}}}", names.join(","))
    };
    let object = object_of("", bytes);
    let similar_names = object_of("propert\\ty_", bytes);
    let sorted = object_of("", 10_240);
    let numbers = (0..bytes / 7).collect::<Value>().to_string();
    let link = |n: usize| json!({"$ref": format!("#/$defs/{n}"), "minimum": 0});
    let mut chain: Map<_, _> = (0..4000).map(|n| (n.to_string(), link(n + 1))).collect();
    chain.insert("4000".into(), true.into());
    let denial = |n: usize| json!({"not": {"$ref": format!("#/$defs/{}", n + 1)}});
    let mut denials: Map<_, _> = (0..2000).map(|n| (n.to_string(), denial(n))).collect();
    denials.insert("2000".into(), true.into());
    let [tower, spire] = [10, 120].map(|levels| "[".repeat(levels) + &"]".repeat(levels));
    let towers = json!({"allOf": vec![json!({"items": {"$ref": "#/$defs/tower"}, "unevaluatedItems": false}); 1000], "$defs": {"tower": {"items": {"$ref": "#/$defs/tower"}}}});
    let spires: Vec<_> = (0..bytes / 248).map(|n| format!("\"{n:x}\":{spire}")).collect();
    let spires = format!("[{{{}}}]", spires.join(","));
    vec![
        ("subschemas", each(json!({"type": "integer"})), list("0")),
        ("nested arrays", towers.clone(), list(&tower)),
        ("deep arrays", towers, list(&spire)),
        ("a chain of references", json!({"items": link(0), "$defs": chain}), list("0")),
        ("a chain of denials", json!({"items": link(0), "$defs": denials}), list("0")),
        ("choices", each(json!({"oneOf": [{"type": "null"}, true]})), list("0")),
        ("bounds", each(json!({"maximum": 1.5})), list("1.25")),
        ("multiples", each(json!({"multipleOf": 7})), list("7777777777777777777777777777777777")),
        ("enums", each(json!({"enum": [{"a": [1, 2]}, 2]})), list(r#"{"a":[1,2]}"#)),
        ("unique items", many(json!({"uniqueItems": true})), numbers),
        ("properties", many(json!({"additionalProperties": true})), object.clone()),
        ("names that are alike", many(json!({"propertyNames": {"minLength": 1}})), similar_names),
        (
            "the values of properties",
            many(json!({"additionalProperties": {"type": "integer"}})),
            object.clone(),
        ),
        ("a large unique item", many(json!({"uniqueItems": true})), format!("[{object}]")),
        ("a deep unique item", many(json!({"uniqueItems": true})), spires),
        (
            "objects that are sorted",
            each(json!({"additionalProperties": {"type": "integer"}})),
            list(&sorted),
        ),
        ("small objects", each(json!({"required": ["a"]})), list(r#"{"b":0,"a":0}"#)),
        ("unevaluated properties", many(json!({"unevaluatedProperties": true})), object),
        (
            "marks",
            json!({"allOf": vec![json!({"items": true}); 1000], "unevaluatedItems": false}),
            list("0"),
        ),
        (
            "scattered marks",
            json!({"allOf": vec![json!({"contains": {"type": "array"}}); 1000], "unevaluatedItems": true}),
            list("[],0"),
        ),
        ("a pattern of many states", json!({"pattern": "a[ab]{900}c"}), text.clone()),
        ("a look-ahead at each place", json!({"pattern": "(?=.*c)"}), text.clone()),
        ("long matches", many(json!({"pattern": "^[ab]*$"})), text.clone()),
        ("short matches", each(json!({"pattern": r"^\p{L}+\b"})), list("\"éa\"")),
        ("formats", each(json!({"format": "date-time"})), list("\"2027-01-01T00:00:00Z\"")),
        ("addresses", each(json!({"format": "email"})), list("\"a@xn--bcher-kva.example\"")),
        ("patterns as values", each(json!({"format": "regex"})), list(r#""(a|b)*[c-d]""#)),
    ]
}
