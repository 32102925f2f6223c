//! Tests the results and the costs of checking bodies against schemas. This is a separate test
//! program, since it counts allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use fastrand::Rng;
use millpond_core::*;
use millpond_schema::*;
use serde_json::{Value, json};

mod random;

const MIB: usize = 1 << 20;

thread_local! {
    /// The bytes that this thread has allocated and not freed, and the peak of that figure.
    static ALLOCATED: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

struct Counting;

#[global_allocator]
static HEAP: Counting = Counting;

fn count(bytes: isize) {
    let (allocated, most) = ALLOCATED.get();
    ALLOCATED.set((allocated + bytes, most.max(allocated + bytes)));
}

#[allow(unsafe_code)]
// SAFETY: both calls go to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn validator(schema: impl ToString) -> Validator {
    let schema = NewSchema::parse(&schema.to_string()).unwrap();
    Validator::new("s", 1, Timestamp::default(), schema.as_str())
}

/// Checks `body`, and asserts that the check stays within its promised limit on memory.
#[track_caller]
fn check(validator: &Validator, body: &str) -> Result<()> {
    ALLOCATED.set((0, 0));
    let result = validator.check_body(body.as_bytes());
    let most = ALLOCATED.get().1 as usize;
    assert!(most <= 50 * (MIB + body.len()), "{most} bytes for {}", validator.schema.schema);
    result
}

/// Asserts that `schema` accepts each body in `passing`, and refuses each in `failing`.
#[track_caller]
fn assert_pass_fail(schema: &str, passing: &[&str], failing: &[&str]) {
    let validator = validator(schema);
    for body in passing {
        assert_eq!(check(&validator, body), Ok(()), "{body}");
    }
    for body in failing {
        assert_eq!(
            check(&validator, body).map_err(|it| it.code()),
            Err(ErrorCode::SchemaMismatch),
            "{body}"
        );
    }
}

/// Trying every branch again to explain this mismatch would cost eight times as much for each
/// level.
#[test]
fn a_mismatch_deep_in_a_recursive_choice_is_named_within_a_moment() {
    let node = |op| json!({"type": "object", "properties": {"op": {"const": op}, "arg": {"$ref": "#"}}, "required": ["op", "arg"]});
    let mut branches = ["not", "neg", "abs", "sin", "cos", "exp", "log", "sqr"].map(node).to_vec();
    branches.push(json!({"type": "number"}));
    let validator = validator(json!({"oneOf": branches}));
    let nested = |levels, inside| {
        format!("{}{inside}{}", r#"{"op":"not","arg":"#.repeat(levels), "}".repeat(levels))
    };
    assert_eq!(check(&validator, &nested(120, "1")), Ok(()));
    let checks = Checks::of("q", validator.into());
    let result = checks.run_quickly(&Commit::new().send("q", nested(7, "\"oops\"")));
    let refusal = result.expect("it takes little work").unwrap_err();
    assert!(refusal.to_string().contains(&format!("at \"{}\"", "/arg".repeat(7))), "{refusal}");
}

#[test]
fn numbers_are_compared_as_they_are_written() {
    let long = "123456789012345678901234567890";
    let next = "123456789012345678901234567891";
    let same = [long, "1.2345678901234567890123456789e29", "123456789012345678901234567890.00"];
    assert_pass_fail(&format!(r#"{{"const":{long}}}"#), &same, &[next]);
    assert_pass_fail(&format!(r#"{{"maximum":{long}}}"#), &same, &[next, "1e400"]);
    assert_pass_fail(
        &format!(r#"{{"exclusiveMinimum":-{next}}}"#),
        &[&format!("-{long}"), "-0"],
        &[&format!("-{next}")],
    );
    assert_pass_fail(
        &format!(r#"{{"enum":[[{{"a":{long}}}]]}}"#),
        &[&format!(r#"[{{"a":{long}}}]"#)],
        &[&format!(r#"[{{"a":{next}}}]"#)],
    );
    assert_pass_fail(r#"{"multipleOf":2}"#, &[long, "0", "1e300"], &[next, "0.2"]);
    assert_pass_fail(r#"{"multipleOf":0.01}"#, &["0.07", "19.99", "-1e2"], &["0.075", "1e-3"]);
    assert_pass_fail(
        r#"{"type":"integer"}"#,
        &["1.0", "1.5e1", "0e-9"],
        &["1.0000000000000000001", "1e-400"],
    );
    assert_pass_fail(
        r#"{"uniqueItems":true}"#,
        &[&format!("[{long},{next}]")],
        &["[0,-0.0]", "[100,1e2]"],
    );
    let first = validator(format!(r#"{{"const":{long}}}"#));
    assert!(!NewSchema::parse(&format!(r#"{{"const":{next}}}"#)).unwrap().repeats(&first.schema));
}

#[test]
fn patterns_can_look_around() {
    let pattern = |source| json!({"pattern": source}).to_string();
    // These two are what pydantic 2.13 writes for a `Decimal`, without and with `max_digits`.
    assert_pass_fail(
        &pattern(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"),
        &[r#""-1.50""#, r#"".5""#],
        &[r#""-.""#, r#""""#, r#""1e""#],
    );
    let digits = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)";
    assert_pass_fail(&pattern(digits), &[r#""123.45""#], &[r#""+""#]);
    assert_pass_fail(
        &pattern(r"(?<=é+)a(?<!éééa)(?=b(?!c))"),
        &[r#""xééab""#],
        &[r#""ab""#, r#""éééab""#, r#""éabc""#],
    );
    let named = r#"{"patternProperties":{"^(?!x-)":{"type":"null"}}}"#;
    assert_pass_fail(named, &[r#"{"x-a":1,"b":null}"#], &[r#"{"b":1}"#]);
    let refusal = NewSchema::parse(&pattern(r"(a)\1")).err().unwrap();
    assert!(refusal.to_string().contains("back-reference"), "{refusal}");
}

#[test]
fn what_is_not_json_is_a_mismatch() {
    let deep = |levels| "[".repeat(levels) + &"]".repeat(levels);
    let failing = ["", "[1,]", "{} x", r#""\ud800""#, "1e99999999999", &deep(129), &deep(100_000)];
    assert_pass_fail(
        "true",
        &["\u{feff} {\"a\\\"\" : [ \"\\\\\" , -1E+2 ]\r\n}\t", &deep(128)],
        &failing,
    );
    assert_pass_fail(
        r#"{"properties":{"a":{"const":2}}}"#,
        &[r#"{"a":1,"\u0061":2}"#],
        &[r#"{"a":2,"a":1}"#],
    );
}

#[test]
fn large_bodies_of_ordinary_schemas_are_within_the_budget() {
    let list =
        |item: &str| format!("[{}{item}]", format!("{item},").repeat(MIB / (item.len() + 1)));
    let event = |kind| {
        json!({"type": "object", "required": ["kind", "at"], "additionalProperties": false, "properties": {
            "kind": {"const": format!("kind-{kind}")}, "at": {"format": "date-time"}, "sku": {"pattern": "^[A-Z]{3}-\\d+$"}}})
    };
    let map: Value = (0..MIB / 10).map(|at| (format!("{at:x}"), 0)).collect();
    let series = |code| json!({"properties": {"code": {"const": code}, "values": {"items": {"minimum": 0}}}});
    let envelope = |kind| json!({"properties": {"header": {"properties": {"kind": {"const": kind}}}}, "additionalProperties": {"minimum": 0}});
    let readings: String = (0..20).map(|at| format!(r#""m{at}":12.5,"#)).collect();
    let cases = [
        (
            json!({"items": {"oneOf": (0..10).map(envelope).collect::<Value>()}}),
            list(&format!(r#"{{{readings}"header":{{"kind":0}}}}"#)),
        ),
        (
            json!({"items": {"oneOf": (0..10).map(series).collect::<Value>()}}),
            list(&format!(r#"{{"values":{},"code":0}}"#, json!(vec![12.5; 20]))),
        ),
        (json!({"additionalProperties": {"type": "integer"}}), map.to_string()),
        (json!({"uniqueItems": true}), format!("[{map}]")),
        (json!({"items": {"type": "integer", "minimum": 0, "maximum": 9}}), list("7")),
        (json!({"items": {"type": "object"}}), list(r#"{"":0}"#)),
        (
            json!({"items": {"oneOf": (0..50).map(event).collect::<Value>()}}),
            list(r#"{"kind":"kind-49","at":"2027-01-01T00:00:00Z","sku":"ABC-12345"}"#),
        ),
        (json!({"pattern": "^(?:[A-Za-z0-9+/]{4})*$"}), format!("\"{}\"", "aGk+".repeat(MIB / 4))),
        (json!({"uniqueItems": true}), (0..MIB / 7).collect::<Value>().to_string()),
    ];
    for (schema, body) in cases {
        assert_eq!(check(&validator(&schema), &body), Ok(()), "{schema}");
    }
}

#[test]
fn a_stored_schema_works_past_the_limits_on_new_ones() {
    // Folding the case of a class is charged far more than it takes here, which keeps this quick.
    let large = json!({"pattern": format!("(?i)^{}$", "[a]?".repeat(300))}).to_string();
    let long = r#"{"multipleOf":0.1000000000000000055511151231257827021181583404541015625}"#;
    for (schema, passing, failing) in [(&*large, r#""aA""#, r#""b""#), (long, "0.3", "0.35")] {
        assert!(NewSchema::parse(schema).is_err());
        let stored = Validator::new("s", 1, Timestamp::default(), schema);
        assert_eq!(NewSchema::restore(&stored.schema).err(), None);
        assert_eq!(stored.check_body(passing.as_bytes()), Ok(()));
        assert_eq!(
            stored.check_body(failing.as_bytes()).unwrap_err().code(),
            ErrorCode::SchemaMismatch
        );
    }
    let broken = Validator::new("orders", 3, Timestamp::default(), r#"{"pattern":"("}"#);
    for refusal in [broken.check_body(b"1").err(), NewSchema::restore(&broken.schema).err()] {
        assert!(refusal.unwrap().to_string().contains("orders@3"));
    }
}

#[test]
fn ordinary_patterns_with_large_counts_fit() {
    let tag =
        |least| json!({"pattern": format!(r"^[\p{{L}}\p{{Z}}\p{{N}}_.:/=+\-@]{{{least},256}}$")});
    let tags = json!({"allOf": (0..6).map(tag).collect::<Value>()});
    for schema in [tags, json!({"pattern": "^.{1,65535}$"})] {
        assert_eq!(NewSchema::parse(&schema.to_string()).err(), None);
    }
}

#[test]
fn a_choice_among_constants_costs_as_little_as_an_enum() {
    type Branch = fn(usize) -> Value;
    let cases: [(_, Branch); 3] = [
        ("oneOf", |at| json!({"const": format!("C{at}"), "title": "a country"})),
        ("anyOf", |at| json!({"const": at})),
        ("oneOf", |at| json!({"const": at, "type": "integer"})),
    ];
    for (choice, branch) in cases {
        let schema = json!({"items": {choice: (0..250).map(branch).collect::<Value>()}});
        let body = Value::from(vec![branch(249)["const"].clone(); 20_000]);
        assert_pass_fail(&schema.to_string(), &[&body.to_string()], &["[250]", r#"["C250"]"#]);
    }
    assert_pass_fail(r#"{"oneOf":[{"const":1},{"const":1.0},{"const":2}]}"#, &["2"], &["1"]);
    assert_pass_fail(r#"{"anyOf":[{"const":1},{"const":1.0}]}"#, &["1"], &["2"]);
    for other in [r#""type":"integer""#, r#""type":"string""#, r#""minimum":2"#] {
        assert_pass_fail(
            &format!(r#"{{"anyOf":[{{"const":1}},{{"const":1.5,{other}}}]}}"#),
            &["1"],
            &["1.5"],
        );
    }
}

#[test]
fn data_in_a_schema_is_not_checked_as_a_schema() {
    let data = json!({"$schema": "http://json-schema.org/draft-07/schema#", "title": 5});
    let schema = json!({"const": data, "enum": [data], "default": data, "examples": [data]});
    assert_pass_fail(&schema.to_string(), &[&data.to_string()], &["{}"]);
    let refusal = NewSchema::parse(&json!({"properties": {"const": data}}).to_string());
    assert!(refusal.err().unwrap().to_string().contains("/properties/const/title"));
    let older = json!({"$schema": data["$schema"], "items": [{"type": "null"}]});
    assert_pass_fail(
        &json!({"properties": {"const": older}}).to_string(),
        &["{}"],
        &[r#"{"const":[1]}"#],
    );
}

#[test]
fn a_check_past_its_budget_is_refused_as_too_complex() {
    for (name, schema, body) in random::costly(30_000) {
        let validator = validator(schema);
        // Spending a whole budget takes long in a debug build, so only the cases that use the most
        // memory do.
        if ["a chain of references", "marks"].contains(&name) {
            let result = check(&validator, &body).map_err(|error| error.code());
            assert_eq!(result, Err(ErrorCode::TooComplex), "{name}");
        }
        assert!(validator.check_body(b"not JSON, but it compiles the schema").is_err());
        let checks = Checks::of("q", validator.into());
        assert_eq!(checks.run_quickly(&Commit::new().send("q", body)), None, "{name}");
    }
    let huge = NewSchema::parse(r#"{"pattern":"(a{1000}){1000}{1000}"}"#);
    assert_eq!(huge.err().map(|error| error.code()), Some(ErrorCode::TooComplex));
}

#[test]
fn the_bodies_of_one_call_share_a_budget() {
    // A format is charged before the library checks it, so this spends much of the budget in little
    // time.
    let checks = Checks::of("q", validator(r#"{"format":"regex"}"#).into());
    let body = format!("\"{}\"", "a".repeat(30_000));
    let batch = |count| Commit::new().send_batch("q", vec![&*body; count]);
    assert_eq!((checks.run(&batch(1)), checks.run_quickly(&batch(1))), (Ok(()), None));
    let refusal = checks.run(&batch(100)).unwrap_err();
    assert!(
        refusal.code() == ErrorCode::TooComplex && refusal.to_string().contains("split the batch")
    );
}

#[test]
fn random_recursive_schemas_stay_within_their_memory() {
    for seed in 0..60 {
        let random = &mut Rng::with_seed(seed);
        let validator = validator(random::schema(random, true));
        let _ = check(&validator, &random::deep_body(random, 60).to_string());
    }
}

/// The `jsonschema` library has no budget, but it gives a second opinion on small bodies.
#[test]
fn random_schemas_decide_as_the_library_does() {
    let mut passed = 0;
    for seed in 0..400 {
        let random = &mut Rng::with_seed(seed);
        let schema = random::schema(random, false);
        let ours = validator(&schema);
        let theirs = jsonschema::validator_for(&schema).unwrap();
        for _ in 0..25 {
            let body = random::body(random, 3);
            let text = body.to_string();
            let faults = ours.violations(text.as_bytes(), 100, &mut Allowance::default()).unwrap();
            let results = [check(&ours, &text).is_ok(), faults.is_empty()];
            assert_eq!(
                results,
                [theirs.is_valid(&body); 2],
                "seed {seed}: {body} against {schema}"
            );
            passed += usize::from(faults.is_empty());
        }
    }
    assert!((1000..9000).contains(&passed), "{passed} of 10,000 passed, which tells little");
}

/// Writes objects whose names repeat, with and without escapes, which `serde_json` could not.
fn untidy_json(random: &mut Rng, levels: u32) -> String {
    const STRINGS: [&str; 6] = [r#""a""#, r#""\u0061""#, r#""""#, r#""é""#, r#""\"]""#, r#""b""#];
    let children = 0..random.u8(..6);
    let mut child = |is_member: bool| {
        let name = if is_member { format!("{} :", STRINGS[random.usize(..6)]) } else { " ".into() };
        name + &untidy_json(random, levels - 1)
    };
    match levels % 3 {
        _ if levels == 0 || children.len() == 5 => match random.usize(..8) {
            6 => "null".into(),
            7 => random.u8(..).to_string(),
            at => STRINGS[at].into(),
        },
        1 => format!("[{}]", children.map(|_| child(false)).collect::<Vec<_>>().join(",")),
        _ => format!("{{{}}}", children.map(|_| child(true)).collect::<Vec<_>>().join(",")),
    }
}

/// Returns a schema that allows only `value`, and checks it both as a whole and part by part.
fn exactly(value: &Value) -> Value {
    match value {
        Value::Array(items) => {
            json!({"const": value, "prefixItems": items.iter().map(exactly).chain([false.into()]).collect::<Value>()})
        }
        Value::Object(members) => json!({
            "const": value, "required": members.keys().collect::<Vec<_>>(), "maxProperties": members.len(),
            "properties": members.iter().map(|(name, value)| (name, exactly(value))).collect::<Value>(),
        }),
        _ => json!({"const": value}),
    }
}

#[test]
fn a_body_is_read_as_the_library_reads_it() {
    let unique = validator(r#"{"uniqueItems":true}"#);
    for seed in 0..200 {
        let random = &mut Rng::with_seed(seed);
        let (body, other) = (untidy_json(random, 5), untidy_json(random, 5));
        let read = |text| serde_json::from_str::<Value>(text).unwrap();
        let validator = validator(exactly(&read(&body)));
        assert_eq!(check(&validator, &body), Ok(()), "{body}");
        assert_eq!(check(&validator, &other).is_ok(), read(&other) == read(&body), "{other}");
        let [with_itself, with_other] = [read(&body).to_string(), other.clone()]
            .map(|second| check(&unique, &format!("[{body},{second}]")).is_ok());
        assert_eq!(
            [with_itself, with_other],
            [false, read(&other) != read(&body)],
            "{body}, {other}"
        );
    }
}

#[test]
fn the_order_and_the_repeats_of_members_in_a_large_object_make_no_difference() {
    let members = (0..3000).map(|at| format!(r#""{at}":{at}"#));
    let (forwards, backwards): (Vec<_>, Vec<_>) = members.clone().zip(members.rev()).unzip();
    let forwards = forwards.join(",");
    let backwards = backwards.join(",");
    let [same, other] = [format!(r#"{{"7":0,{backwards}}}"#), format!(r#"{{{backwards},"7":0}}"#)];
    let schema = format!(r#"{{"const":{{{forwards}}},"required":["0","7","2999"]}}"#);
    assert_pass_fail(&schema, &[&same], &[&other]);
    let [twins, differing] = [same, other].map(|second| format!("[{{{forwards}}},{second}]"));
    assert_pass_fail(r#"{"uniqueItems":true}"#, &[&differing], &[&twins]);
}
