//! Fuzzes the parser of SQS's Query protocol: it must not panic, and what it makes of a form must not
//! depend on the order or the spelling of the parameters.

#![no_main]

#[path = "../../crates/server/src/sqs/query.rs"]
mod query;

fn escaped(text: &str) -> String {
    text.bytes().map(|byte| format!("%{byte:02X}")).collect()
}

libfuzzer_sys::fuzz_target!(|form: &[u8]| {
    let parsed = query::parse(&[form]);
    let Ok(pairs) = query::pairs(form).collect::<Result<Vec<_>, _>>() else {
        return assert!(parsed.is_err());
    };
    let respelled =
        pairs.iter().rev().map(|(name, value)| format!("{}={}", escaped(name), escaped(value)));
    let respelled = respelled.collect::<Vec<_>>().join("&");
    assert_eq!(parsed.ok(), query::parse(&[respelled.as_bytes()]).ok());
});
