//! MPNet's bias for attention's scores, which is learned for buckets of distance.

use crate::error::Result;
use crate::model::weights::reader::Reader;
use crate::ops::RelativeBias;

const BUCKETS: usize = 32;

/// Half of the buckets are for keys after the query. On each side, the first 8 distances have a bucket each,
/// and then each bucket is √2 times as wide as the one before.
fn bucket(distance: isize) -> usize {
    let far = distance.unsigned_abs();
    let within_side = if far < 8 { far } else { 15.min(8 + (far * far / 64).ilog2() as usize) };
    within_side + if distance > 0 { BUCKETS / 2 } else { 0 }
}

pub(super) fn load(root: &Reader, name: &str, heads: usize) -> Result<RelativeBias> {
    let (table, reach) =
        (&root.weight(name, &[BUCKETS, heads])?.to_vec()?, RelativeBias::REACH as isize);
    let row = |head| (-reach..reach).map(move |distance| table[bucket(distance) * heads + head]);
    Ok(RelativeBias { values: (0..heads).flat_map(row).collect() })
}
