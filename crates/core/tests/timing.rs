//! Tests the times at which cron expressions and calendars run.

use millpond_core::Timing;
use millpond_core::internal::*;
use serde_json::{Value, json};

/// Returns the next `count` runs in local time, without the seconds if they are zero.
fn runs(timing: &Timing, after: &str, count: usize) -> Vec<String> {
    let runs = timing.runs_after(after.parse().unwrap(), count).unwrap();
    runs.into_iter().map(|run| timing.local(run)[4..].replace(":00 ", " ")).collect()
}

/// Returns the dates of a calendar's first runs from the start of 2027, which is a Friday.
fn days(calendar: Value, count: usize) -> String {
    let runs = runs(&Timing::calendar(&calendar.to_string()), "2026-12-31T23:59:59Z", count);
    let days: Vec<_> = runs.iter().map(|run| run[..10].trim_start_matches("2027-")).collect();
    days.join(" ")
}

fn refusal(timing: Timing) -> String {
    timing.runs_after("2027-01-01T00:00:00Z".parse().unwrap(), 1).unwrap_err().to_string()
}

#[test]
fn a_fixed_time_runs_once_when_the_clocks_change() {
    let both = |cron, at: Value| {
        let calendar = json!({"rules": [{"every": "day", "at": at}]}).to_string();
        [Timing::cron(cron), Timing::calendar(&calendar)].map(|t| t.timezone("America/New_York"))
    };
    for timing in both("30 2 * * *", json!("02:30"))
        .iter()
        .chain(&both("15,30 2 * * *", json!(["2:30", "2:15"])))
    {
        let got = runs(timing, "2027-03-13T12:00:00Z", 2);
        assert_eq!((&*got[0], &got[1][..10]), ("2027-03-14 03:00 -04:00", "2027-03-15"));
    }
    for timing in both("30 1 * * *", json!("01:30")) {
        let expected = ["2027-11-07 01:30 -04:00", "2027-11-08 01:30 -05:00"];
        assert_eq!(runs(&timing, "2027-11-06T12:00:00Z", 2), expected);
        // This search starts inside the repeated hour, after the clocks have gone back.
        assert_eq!(runs(&timing, "2027-11-07T06:10:00Z", 1), expected[1..]);
    }
}

#[test]
fn an_interval_keeps_its_pace_when_the_clocks_change() {
    let timing = Timing::cron("*/15 * * * *").timezone("America/New_York");
    for start in ["2027-03-14T04:00:00Z", "2027-11-07T03:00:00Z"] {
        let runs = timing.runs_after(start.parse().unwrap(), 30).unwrap();
        assert!(runs.windows(2).all(|pair| pair[1].since(pair[0]).as_secs() == 900), "{runs:?}");
    }
}

#[test]
fn a_day_field_that_starts_with_a_star_makes_both_apply() {
    for (expression, days) in [
        ("0 0 */2 * 1", ["01-11", "01-25", "02-01"]),
        ("0 0 0 */2 * 1", ["01-11", "01-25", "02-01"]),
        ("0 0 1-7 * */7", ["01-03", "02-07", "03-07"]),
        ("0 0 1-31/2 * 1", ["01-03", "01-04", "01-05"]),
        ("0 0 ? * FRI#L", ["01-29", "02-26", "03-26"]),
        ("0 0 ? * mon#2", ["01-11", "02-08", "03-08"]),
        ("*/60 */24 * * MON", ["01-04", "01-11", "01-18"]),
    ] {
        let got = runs(&Timing::cron(expression), "2027-01-01T00:00:00Z", 3);
        assert_eq!(got, days.map(|day| format!("2027-{day} 00:00 +00:00")), "{expression}");
    }
}

#[test]
fn a_cron_line_that_would_run_at_other_times_than_it_seems_to_is_refused() {
    for (expression, naming) in [
        ("0 15 10 ? * 6L", "FRI to Quartz and SAT in a crontab"),
        ("0 0 ? * 0-6", "0, which is SUN in a crontab, but Quartz counts from 1"),
        ("0 9 ? * MON,3-5", "weekday 3"),
        ("*/90 * * * *", "90 minutes"),
        ("0,5/61 * * * * *", "61 seconds"),
        ("0 */36 * * *", "36 hours"),
        ("0 0 */45 * *", "45 days"),
        ("0 0 1 */18 *", "18 months"),
        ("0 0 * * */14", "14 weekdays"),
    ] {
        assert!(refusal(Timing::cron(expression)).contains(naming), "{expression}");
    }
}

#[test]
fn cron_expressions_read_as_people_write_them() {
    let cases = [
        ("@hourly", "2027-01-01 01:00"),
        (" @Daily\r\n", "2027-01-02 00:00"),
        ("*/20 * * * * *", "2027-01-01 00:00:20"),
        ("0 9 * * mon-thu", "2027-01-04 09:00"),
        ("0 0 * * 7", "2027-01-03 00:00"),
        ("0 0 13 * SAT", "2027-01-02 00:00"),
        ("0/5 0 L feb *", "2027-02-28 00:00"),
        ("0 0 29 2 *", "2028-02-29 00:00"),
    ];
    for (expression, expected) in cases {
        let got = runs(&Timing::cron(expression), "2027-01-01T00:00:00.250Z", 1);
        assert_eq!(got, [format!("{expected} +00:00")], "{expression}");
    }
    for bad in ["", "* * * *", "60 * * * *", "* * * * * * *", "@reboot", "*/0 * * * *", "é * * * *"]
    {
        assert!(refusal(Timing::cron(bad)).contains("not a cron expression"), "{bad}");
    }
    assert!(refusal(Timing::cron("0 0 30 2 *")).contains("never run"));
    assert!(refusal(Timing::cron("@daily").timezone("new york")).contains("America/New_York"));
}

#[test]
fn rules_name_their_days() {
    let cases = [
        (json!({"every": "day"}), "01-01 01-02 01-03"),
        (json!({"every": "Weekday"}), "01-01 01-04 01-05"),
        (json!({"every": "tuesday"}), "01-05 01-12 01-19"),
        (json!({"every": "3 days", "from": "2026-12-30"}), "01-02 01-05 01-08"),
        (json!({"every": "2 days", "from": "2027/1/1", "on": "weekday"}), "01-01 01-05 01-07"),
        (
            json!({"every": "2 weeks", "from": "2026-12-23", "on": ["mon", "Sun"]}),
            "01-04 01-10 01-18",
        ),
        (json!({"every": "month", "on": 31}), "01-31 03-31 05-31"),
        (json!({"every": "month", "on": "last"}), "01-31 02-28 03-31"),
        (json!({"every": "month", "on": "2nd to last day"}), "01-30 02-27 03-30"),
        (json!({"every": "month", "on": "5th mon"}), "03-29 05-31 08-30"),
        (json!({"every": "month", "on": "last fri", "in": ["feb", 12]}), "02-26 12-31 2028-02-25"),
        (
            json!({"every": "3 months", "on": "the first", "from": "2026-11-01"}),
            "02-01 05-01 08-01",
        ),
        (json!({"every": "year", "on": "feb 29"}), "2028-02-29 2032-02-29 2036-02-29"),
        (json!({"every": "year", "on": "last day of february"}), "02-28 2028-02-29 2029-02-28"),
        (json!({"every": "year", "on": "4th thu of nov"}), "11-25 2028-11-23 2029-11-22"),
        (json!({"every": "year", "on": "easter"}), "03-28 2028-04-16 2029-04-01"),
        (
            json!({"every": "year", "on": "easter", "from": "2049-01-01"}),
            "2049-04-18 2050-04-10 2051-04-02",
        ),
        (json!({"every": "day", "from": "2027-02-01 00:01", "until": "2027-02-03"}), "02-02 02-03"),
    ];
    for (rule, expected) in cases {
        assert_eq!(days(json!({"rules": [rule]}), 3), expected, "{rule}");
    }
}

#[test]
fn business_days_leave_out_the_weekend_and_holidays() {
    let holidays = json!(["jan 1", "2027-01-05", "3rd mon of jan", "easter-2", "easter + 1"]);
    let cases = [
        (json!({"every": "business day"}), "01-04 01-06 01-07"),
        (json!({"every": "business day", "from": "2027-03-25"}), "03-25 03-30 03-31"),
        (json!({"every": "month", "on": "2nd business day"}), "01-06 02-02 03-02"),
        (json!({"every": "month", "on": "last business day"}), "01-29 02-26 03-31"),
        (json!({"every": "month", "on": 16, "roll": "next"}), "01-19 02-16 03-16"),
        (json!({"every": "month", "on": 28, "roll": "previous"}), "01-28 02-26 03-25"),
        (json!({"every": "month", "on": "last", "offset": 2}), "01-06 02-02 03-02"),
        (json!({"every": "month", "on": 1, "offset": -1}), "01-29 02-26 03-31"),
    ];
    for (rule, expected) in cases {
        assert_eq!(days(json!({"rules": [rule], "holidays": holidays}), 3), expected, "{rule}");
    }
    let gulf = json!({"rules": [{"every": "business day"}], "weekend": ["fri", "sat"]});
    assert_eq!(days(gulf, 2), "01-03 01-04");
}

#[test]
fn exceptions_skip_move_and_add_runs() {
    let calendar = json!({
        "rules": [{"every": "weekday", "at": "09:00"}, {"every": "friday", "at": ["9:00", "17:00:30"]}],
        "skip": "2027-01-04",
        "move": {"2027-01-01": "2027-01-02", "2027-01-05": "2027-01-06T07:00", "2027-01-03": "2027-01-04"},
        "extra": ["2027-01-04 12:00"],
    });
    let timing = Timing::calendar(&calendar.to_string()).timezone("europe/berlin");
    let expected = ["02 09:00", "02 17:00:30", "04 12:00", "06 07:00", "06 09:00"];
    let expected = expected.map(|run| format!("2027-01-{run} +01:00"));
    assert_eq!(runs(&timing, "2026-12-31T20:00:00Z", 5), expected);
}

/// A schedule asks for one run at a time, each from the run before.
#[test]
fn a_calendar_gives_the_same_runs_from_any_start() {
    let calendar = json!({
        "rules": [
            {"every": "month", "on": [1, "last"], "offset": 7, "at": "02:30"},
            {"every": "3 weeks", "on": "sun", "from": "2026-01-01", "offset": -30, "roll": "next"},
            {"every": "month", "on": 25, "roll": "previous", "until": "2029-12-24"},
        ],
        "holidays": ["august", "dec 25"],
        "move": {"2027-06-25": "2027-02-02"},
    });
    let timing = Timing::calendar(&calendar.to_string()).timezone("Europe/Paris");
    let all = timing.runs_after("2027-01-01T00:00:00Z".parse().unwrap(), 200).unwrap();
    assert_eq!(all.len(), 200);
    assert!(all.windows(2).all(|pair| timing.runs_after(pair[0], 1).unwrap() == pair[1..]));
}

#[test]
fn a_bad_calendar_is_refused_with_the_place_and_the_fix() {
    let rule = |rule: Value| json!({"rules": [{"every": "day"}, rule]});
    let cases = [
        (json!({}), "never run"),
        (json!([]), "array"),
        (json!({"rule": []}), "did you mean `rules`"),
        (json!({"rules": [{"every": "day", "until": "2026-01-01"}]}), "never run"),
        (json!({"rules": [{"every": "business day"}], "holidays": "day"}), "never run"),
        (json!({"rules": [{"every": "day"}], "extra": "2027-01-04"}), "times of day"),
        (json!({"rules": [{"every": "day"}], "skip": "04/01/2027"}), "`skip`: \"04/01/2027\""),
        (rule(json!({"every": "fortnight"})), "`rules[1].every`"),
        (rule(json!({"every": "0 days"})), "not a period"),
        (rule(json!({"every": "week"})), "say `on` which days"),
        (rule(json!({"every": "year", "on": 5})), "which month"),
        (rule(json!({"every": "2 days"})), "`from`"),
        (rule(json!({"every": "year", "on": "feb 30"})), "no such day"),
        (rule(json!({"every": "month", "on": 31, "in": "apr"})), "`rules[1]` would never run"),
        (
            rule(json!({"every": "day", "from": "2030-01-01", "until": "2020-01-01"})),
            "`rules[1]` would never",
        ),
        (rule(json!({"every": "day", "from": "8 jan 2027"})), "\"8 jan 2027\" is not a date"),
        (rule(json!({"every": "day", "at": "24:00"})), "not a time of day"),
        (rule(json!({"every": "day", "from": "2027-01-01T00:00:00Z"})), "no offset"),
        (rule(json!({"every": "day", "offset": -32768})), "-365 to 365"),
    ];
    for (calendar, naming) in cases {
        let refusal = refusal(Timing::calendar(&calendar.to_string()));
        assert!(refusal.contains(naming), "{calendar}: {refusal}");
    }
}

#[test]
fn the_end_of_time_is_no_panic() {
    let rule =
        json!({"every": "65535 years", "on": "easter+365", "from": "0000-01-01", "offset": 365});
    let calendar = json!({"rules": [rule]}).to_string();
    let daily = r#"{"rules":[{"every":"day","at":"23:59","offset":-3}]}"#;
    for timing in [Timing::cron("@daily"), Timing::calendar(&calendar), Timing::calendar(daily)] {
        let after = "9999-12-30T21:00:00Z".parse().unwrap();
        assert!(timing.timezone("Pacific/Kiritimati").runs_after(after, 1000).is_err());
    }
}

#[test]
fn a_rule_that_has_run_out_spoils_no_other() {
    let ended = [
        json!({"every": "day", "on": "2026-01-31"}),
        json!({"every": "month", "on": 25, "until": "2027-01-09"}),
    ];
    assert_eq!(days(json!({"rules": [ended[0], ended[1], {"every": "friday"}]}), 2), "01-01 01-08");
}
