//! Functions of a few fields each: of options, places, pixels, samples and vectors.

use std::convert::identity;
use std::f32::consts::{FRAC_PI_4, TAU};

use fuselane::ndarray::{Array1, Zip};
use fuselane::{Complex, Expr, fuse};

use super::Case;

/// A formula that reads the same on placeholders and on numbers.
macro_rules! both {
    ($case:expr, $name:expr, $field:expr, $formula:expr) => {
        $case.by_records($name, $field, $formula, $formula)
    };
}

fn byte(x: f32) -> u8 {
    (x * 255.0) as u8
}

fn sample(x: f32) -> Complex<f32> {
    Complex::new(x - 0.3, 0.8 - x * x)
}

pub fn run(case: &Case) {
    finance(case);
    geometry(case);
    pixels(case);
    signals(case);
    tables(case);
}

fn finance(case: &Case) {
    case.by_records(
        "black scholes",
        |x| x + 0.5,
        |[spot, strike, years]| {
            let normal = |x: Expr| (x * (1.5976 + 0.070566 * x * x)).sigmoid();
            let (spread, discounted) = (0.3 * years.sqrt(), strike * (-0.02 * years).exp());
            let upper = ((spot / strike).log() + 0.065 * years) / spread;
            [spot * normal(upper) - discounted * normal(upper - spread)]
        },
        |[spot, strike, years]| {
            let normal = |x: f32| 1.0 / (1.0 + (-x * (1.5976 + 0.070566 * x * x)).exp());
            let (spread, discounted) = (0.3 * years.sqrt(), strike * (-0.02 * years).exp());
            let upper = ((spot / strike).ln() + 0.065 * years) / spread;
            [spot * normal(upper) - discounted * normal(upper - spread)]
        },
    );
    case.by_records(
        "annuity",
        |x| f64::from(x) + 0.5,
        |[rate, years]| [rate / 100 / (1 - (1 + rate / 100).pow(-20 * years))],
        |[rate, years]| [rate / 100.0 / (1.0 - (1.0 + rate / 100.0).powf(-20.0 * years))],
    );
}

fn geometry(case: &Case) {
    case.by_records(
        "haversine",
        identity,
        |[a, b, c, d]| {
            [(((c - a) / 2).sin().square() + a.cos() * c.cos() * ((d - b) / 2).sin().square()).sqrt().asin()]
        },
        |[a, b, c, d]| {
            [(((c - a) / 2.0).sin().powi(2) + a.cos() * c.cos() * ((d - b) / 2.0).sin().powi(2)).sqrt().asin()]
        },
    );
    case.by_records(
        "mercator",
        identity,
        |[north, east]| [6378 * east, 6378 * (north / 2 + FRAC_PI_4).tan().log()],
        |[north, east]| [6378.0 * east, 6378.0 * (FRAC_PI_4 + north / 2.0).tan().ln()],
    );
    case.by_records(
        "wind chill",
        identity,
        |[heat, wind]| [13.12 + 0.6215 * heat + (0.3965 * heat - 11.37) * wind.pow(0.16)],
        |[heat, wind]| [13.12 + 0.6215 * heat + (0.3965 * heat - 11.37) * wind.powf(0.16)],
    );
    both!(case, "rotary", identity, |[x, y, turn]| [x * turn.cos() - y * turn.sin(), x * turn.sin() + y * turn.cos()]);
    both!(case, "directions", identity, |[x, y, z]| [x, y, z].map(|part| part / (x * x + y * y + z * z).sqrt()));
    both!(case, "triangle normals", identity, |[a, b, c, x, y, z]| [b * z - c * y, c * x - a * z, a * y - b * x]);
    both!(case, "lorenz step", identity, |[x, y, z]| {
        [x + 0.1 * (y - x), y + 0.01 * (x * (28.0 - z) - y), z + 0.01 * (x * y - 2.667 * z)]
    });
    both!(case, "compose rotations", identity, |[a, b, c, d, e, f, g, h]| {
        let (real, first) = (a * e - b * f - c * g - d * h, a * f + b * e + c * h - d * g);
        [real, first, a * g - b * h + c * e + d * f, a * h + b * g - c * f + d * e]
    });
}

fn pixels(case: &Case) {
    case.by_records(
        "grey",
        byte,
        |pixel| {
            let [red, green, blue] = pixel.map(Expr::cast::<i32>);
            [((77 * red + 150 * green + 29 * blue) >> 8).cast::<u8>()]
        },
        |pixel| {
            let [red, green, blue] = pixel.map(i32::from);
            [((77 * red + 150 * green + 29 * blue) >> 8) as u8]
        },
    );
    case.by_records(
        "to luma and chroma",
        byte,
        |[red, green, blue]| {
            let luma = 0.299 * red + 0.587 * green + 0.114 * blue;
            [luma, 0.564 * (blue - luma) + 128, 0.713 * (red - luma) + 128]
        },
        |pixel| {
            let [red, green, blue] = pixel.map(f32::from);
            let luma = 0.299 * red + 0.587 * green + 0.114 * blue;
            [luma, 0.564 * (blue - luma) + 128.0, 0.713 * (red - luma) + 128.0]
        },
    );
    case.by_records(
        "blend",
        byte,
        |[front, back]| [((front.cast::<i16>() * 77 + back.cast::<i16>() * 51) >> 7).cast::<u8>()],
        |[front, back]| [((i16::from(front) * 77 + i16::from(back) * 51) >> 7) as u8],
    );
    case.by_records(
        "linear light",
        identity,
        |[x]| [x.le(0.04045).select(x / 12.92, ((x + 0.055) / 1.055).pow(2.4))],
        |[x]| [if x <= 0.04045 { x / 12.92 } else { ((x + 0.055) / 1.055).powf(2.4) }],
    );
    case.by_records(
        "saturation",
        identity,
        |[red, green, blue]| [1 - red.fmin(green).fmin(blue) / red.fmax(green).fmax(blue)],
        |[red, green, blue]| [1.0 - red.min(green).min(blue) / red.max(green).max(blue)],
    );
}

fn signals(case: &Case) {
    case.by_records("demodulate", sample, |[a, b]| [(b * a.conj()).angle()], |[a, b]| [(b * a.conj()).arg()]);
    case.by_records(
        "decibels",
        sample,
        |[z]| [10 * (z.real().square() + z.imag().square() + 1e-9).log10()],
        |[z]| [10.0 * (z.norm_sqr() + 1e-9).log10()],
    );
    case.by_records(
        "mix down",
        identity,
        |[x, y, seconds]| {
            let z = x.complex(y) * x.full_like(1).polar(seconds * -TAU);
            [z.real(), z.imag()]
        },
        |[x, y, seconds]| {
            let z = Complex::new(x, y) * Complex::cis(-TAU * seconds);
            [z.re, z.im]
        },
    );
    case.by_records(
        "wiener",
        sample,
        |[seen, response]| {
            let z = seen * response.conj() / (response.abs().square() + 0.1);
            [z.real(), z.imag()]
        },
        |[seen, response]| {
            let z = seen * response.conj() / (response.norm_sqr() + 0.1);
            [z.re, z.im]
        },
    );
    case.by_records(
        "mu law",
        |x| ((x - 0.5) * 6e4) as i16,
        |[left, right]| {
            let mono = (left.cast::<f32>() + right) / 65536;
            [((255 * mono.abs()).log1p() / 256_f32.ln()).copysign(mono)]
        },
        |[left, right]| {
            let mono = (f32::from(left) + f32::from(right)) / 65536.0;
            [((255.0 * mono.abs()).ln_1p() / 256_f32.ln()).copysign(mono)]
        },
    );
    case.by_records(
        "escape time",
        sample,
        |[c]| {
            let orbit = std::iter::successors(Some(c), |&z| Some(z * z + c)).take(6);
            [orbit.fold(Expr::from(0), |count, z| count + (z.real().square() + z.imag().square()).lt(4).cast::<i32>())]
        },
        |[c]| {
            let orbit = std::iter::successors(Some(c), |&z| Some(z * z + c)).take(6);
            [orbit.map(|z| i32::from(z.norm_sqr() < 4.0)).sum::<i32>()]
        },
    );
}

fn tables(case: &Case) {
    case.by_records(
        "hash buckets",
        |x| (x * 2e9) as i64,
        |[key]| {
            let mixed = ((key ^ (key >> 16)) * 0x45D_9F3B) & 0xFFFF_FFFF_i64;
            [(mixed ^ (mixed >> 13)).remainder(1009).cast::<i32>()]
        },
        |[key]| {
            let mixed = ((key ^ (key >> 16)) * 0x45D_9F3B) & 0xFFFF_FFFF;
            [((mixed ^ (mixed >> 13)) % 1009) as i32]
        },
    );
    let (x, curve) = (case.table(64), Array1::from_shape_fn(256, |k| (k as f32).sqrt()));
    let (image, tone) = (x.mapv(byte), fuse(|[image, curve]| curve.take(0, image)));
    let plain = |all| collect!(Zip::from(&image), all, |&level| curve[usize::from(level)]);
    case.measure("tone curve", || tone.call((&image, &curve)), plain);
    let interpolate = fuse(|[x, curve]| {
        let below = (x * 254).cast::<i32>();
        curve.take(0, below).lerp(curve.take(0, below + 1), x * 254 - below)
    });
    let between = |&x: &f32| {
        let below = (x * 254.0) as usize;
        curve[below] + (x * 254.0 - below as f32) * (curve[below + 1] - curve[below])
    };
    case.measure("interpolate", || interpolate.call((&x, &curve)), |all| collect!(Zip::from(&x), all, between));
}
