//! Flips a bit in, truncates or removes each part of each kind of file. Then either nothing is
//! missing, or an error says where the damage is and a repair saves the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millpond::internals::*;
use millpond::*;
use millpond_log::disk::OsDisk;

use crate::KIB;

type Files = BTreeMap<PathBuf, Vec<u8>>;

const BODY_BYTES: usize = 8 * KIB;

#[derive(Clone, Copy, Debug)]
enum Corruption {
    Flip(usize),
    Cut(usize),
    Remove,
}

fn body(kind: &str, number: usize) -> String {
    format!("<{kind} {number}>{}", "x".repeat(BODY_BYTES))
}

async fn open(dir: &Path) -> Result<Broker> {
    Options::new().disk(Arc::new(OsDisk), 256 * KIB).open(dir).await
}

/// Opens the directory, and returns the bodies of all its jobs and events, and its groups' cursors.
async fn contents(dir: &Path) -> Result<BTreeSet<Vec<u8>>> {
    let broker = open(dir).await?;
    let mut bodies = BTreeSet::new();
    for queue in broker.queues(None, 10).await?.items {
        let jobs = broker.messages(&queue.name, Filter::new().limit(1000)).await?.items;
        bodies.extend(jobs.into_iter().filter(|job| job.state != State::Done).map(|job| job.body));
    }
    for topic in broker.topics(None, 10).await?.items {
        let events = broker.read(&topic.name, Seek::Start, Poll::new().max(1000)).await?.messages;
        bodies.extend(events.into_iter().map(|event| event.body));
        bodies.extend(topic.groups.iter().map(|group| format!("cursor {}", group.cursor).into()));
    }
    Ok(bodies)
}

/// The files of an intact data directory, and `all` that [`contents`] finds in it.
struct Sample {
    files: Files,
    all: BTreeSet<Vec<u8>>,
    /// The newest segments after a kill. Their last sync may not be recorded anywhere, so damage at
    /// their end can look like a torn write.
    may_be_torn: Vec<PathBuf>,
}

/// Makes a directory in which the journal and a topic each have sealed segments and one that is
/// being written.
async fn sample(is_killed: bool) -> Sample {
    let dir = tempfile::tempdir().unwrap();
    let broker = open(dir.path()).await.unwrap();
    for number in 0..70 {
        broker.send("q", body("job", number)).await.unwrap();
    }
    for number in 0..12 {
        broker.publish("t", body("event", number)).await.unwrap();
    }
    broker.seek("t", "g", Seek::Offset(3)).await.unwrap();
    let first = broker.receive("q", Receive::new()).await.unwrap();
    broker.ack("q", [&first[0].receipt]).await.unwrap();
    if !is_killed {
        broker.close().await.unwrap();
    }
    let mut files = Files::new();
    let mut unread = vec![dir.path().to_owned()];
    while let Some(path) = unread.pop() {
        match fs::read_dir(&path) {
            Ok(entries) => unread.extend(entries.map(|entry| entry.unwrap().path())),
            Err(_) => {
                _ = files.insert(path.strip_prefix(&dir).unwrap().into(), fs::read(&path).unwrap())
            }
        }
    }
    // Segments after the fourth are left out, since one unused segment tests as much as several.
    files.retain(|path, _| {
        path.extension().is_none() || path.file_name() <= Some("0000000004.seg".as_ref())
    });
    drop(broker);
    let newest = |last: String| {
        files.iter().find(|(_, bytes)| is_in(bytes, last.as_bytes())).unwrap().0.clone()
    };
    let lasts = [body("job", 69), body("event", 11)].into_iter();
    let may_be_torn = lasts.filter(|_| is_killed).map(newest).collect();
    Sample { files, all: contents(dir.path()).await.unwrap(), may_be_torn }
}

fn is_in(bytes: &[u8], body: &[u8]) -> bool {
    String::from_utf8_lossy(bytes).contains(str::from_utf8(&body[..12]).unwrap())
}

/// Returns the length of `bytes` without the zeros at the end.
fn used(bytes: &[u8]) -> usize {
    bytes.iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)
}

fn corruptions(bytes: &[u8]) -> impl Iterator<Item = Corruption> {
    let used = used(bytes).max(1);
    // These hit the header's fields, the first mark and frame, a manifest's second copy, the
    // middle, the end, and the space beyond it.
    let places = [
        0,
        8,
        12,
        16,
        24,
        28,
        32,
        36,
        40,
        44,
        52,
        57,
        61,
        66,
        4096,
        4120,
        used / 2,
        used - 1,
        used + 9,
    ];
    let flips = places.into_iter().filter(|at| *at < bytes.len()).map(Corruption::Flip);
    let cuts = [0, 20, 45, used / 2, used - 1, used]
        .into_iter()
        .filter(|at| *at < bytes.len())
        .map(Corruption::Cut);
    flips.chain(cuts).chain([Corruption::Remove])
}

/// Applies `corruption` to the file `target` in a copy of the sample, and checks what opening and
/// repairing then lose. Returns whether the damage was reported.
async fn check_corruption(
    Sample { files, all, may_be_torn }: &Sample,
    target: &Path,
    corruption: Corruption,
) -> bool {
    let dir = tempfile::tempdir().unwrap();
    let case = format!("{corruption:?} of {}", target.display());
    for (path, bytes) in files {
        let (path, mut bytes, corruption) =
            (dir.path().join(path), bytes.clone(), (path == target).then_some(corruption));
        match corruption {
            Some(Corruption::Flip(at)) => bytes[at] ^= 0x10,
            Some(Corruption::Cut(at)) => bytes.truncate(at),
            Some(Corruption::Remove) => continue,
            None => {}
        }
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, bytes)).unwrap();
    }
    let error = match contents(dir.path()).await {
        Ok(found) if found == *all => return false,
        // Unreported loss is allowed only where the damage looks like a torn write, and may cost no
        // more than such a write would.
        Ok(found) => {
            let intact = match corruption {
                Corruption::Flip(at) => at.max(used(&files[target]) - BODY_BYTES),
                Corruption::Cut(at) => at,
                Corruption::Remove => usize::MAX,
            };
            let rest =
                files[target].get(intact.saturating_sub(BODY_BYTES + 100)..).unwrap_or_default();
            let is_torn = |lost: &Vec<u8>| *lost == b"cursor 3" || is_in(rest, lost);
            let is_tail = may_be_torn.iter().any(|path| path == target) && !rest.is_empty();
            assert!(
                is_tail && all.difference(&found).all(is_torn),
                "{case} loses messages in silence"
            );
            return false;
        }
        Err(error) => error.to_string(),
    };
    assert!(
        error.contains(target.to_str().unwrap()) && error.contains("offset"),
        "{case}: {error}"
    );

    let findings = internals::directory::check(dir.path(), true, &mut |_| {})
        .unwrap_or_else(|error| panic!("{case}: {error}"));
    assert!(
        findings.iter().any(|finding| !finding.report.damage.is_empty()),
        "{case} is not found"
    );
    let saved = contents(dir.path())
        .await
        .unwrap_or_else(|error| panic!("{case} is not repaired: {error}"));
    let harmed_bytes = match corruption {
        Corruption::Flip(_) => 1,
        Corruption::Cut(at) => files[target].len() - at,
        Corruption::Remove => files[target].len(),
    };
    // A repair may undo a later step: the seek, or the ack.
    let lost: Vec<_> = all.difference(&saved).filter(|lost| *lost != b"cursor 3").collect();
    assert!(saved.difference(all).all(|back| *back == body("job", 0).as_bytes()), "{case}");
    assert!(lost.iter().all(|body| is_in(&files[target], body)), "{case} harms another file");
    assert!(
        lost.len() <= harmed_bytes.div_ceil(BODY_BYTES),
        "{case} costs {} messages",
        lost.len()
    );
    true
}

async fn corrupt_each_part(is_killed: bool) {
    let sample = sample(is_killed).await;
    assert_eq!(sample.all.len(), 82);
    let mut reported = 0;
    for (target, bytes) in &sample.files {
        for corruption in corruptions(bytes) {
            reported += usize::from(check_corruption(&sample, target, corruption).await);
        }
    }
    assert!(reported > 100, "only {reported} were reported");
}

#[tokio::test]
async fn damage_anywhere_is_harmless_or_named_and_a_repair_saves_the_rest() {
    corrupt_each_part(false).await;
}

#[tokio::test]
async fn after_a_kill_only_damage_to_the_newest_writes_passes_for_a_torn_one() {
    corrupt_each_part(true).await;
}
