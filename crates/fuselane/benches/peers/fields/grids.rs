//! Functions of neighbours in a grid, and of all pairs of two lists.

use fuselane::ndarray::{ArrayView1, ArrayView2, Axis, Zip, s};
use fuselane::{Expr, fuse};

use super::{Case, columns};

/// The inner points of a grid, moved by up to one place.
fn moved(u: Expr, down: isize, right: isize) -> Expr {
    let along = |u: Expr, dim, by: isize| if by == 1 { u.slice(dim, 2.., 1) } else { u.slice(dim, 1 + by..by - 1, 1) };
    along(along(u, 0, down), 1, right)
}

pub fn run(case: &Case) {
    stencils(case);
    resampling(case);
    pairs(case);
}

fn stencils(case: &Case) {
    let grid = case.table(case.count.isqrt());
    let [up, left, own, right, down] =
        [s![..-2, 1..-1], s![1..-1, ..-2], s![1..-1, 1..-1], s![1..-1, 2..], s![2.., 1..-1]]
            .map(|part| grid.slice(part));
    let heat = fuse(|[u]| 0.2 * (moved(u, -1, 0) + moved(u, 0, -1) + moved(u, 0, 0) + moved(u, 0, 1) + moved(u, 1, 0)));
    let cross = || Zip::from(up).and(left).and(own).and(right).and(down);
    let plain = |all| collect!(cross(), all, |a, b, c, d, e| 0.2 * (a + b + c + d + e));
    case.measure("heat step", || heat.call(&grid), plain);

    let sobel = fuse(|[u]| {
        let across = |by| moved(u, -1, by) + 2 * moved(u, 0, by) + moved(u, 1, by);
        let along = |by| moved(u, by, -1) + 2 * moved(u, by, 0) + moved(u, by, 1);
        (across(1) - across(-1)).hypot(along(1) - along(-1))
    });
    let edge = |u: ArrayView2<f32>| {
        let (across, along) =
            (|k| u[[0, k]] + 2.0 * u[[1, k]] + u[[2, k]], |k| u[[k, 0]] + 2.0 * u[[k, 1]] + u[[k, 2]]);
        ((across(2) - across(0)).powi(2) + (along(2) - along(0)).powi(2)).sqrt()
    };
    case.measure("sobel", || sobel.call(&grid), |all| collect!(Zip::from(grid.windows((3, 3))), all, edge));

    let cells = grid.mapv(|x| u8::from(x > 0.6));
    let life = fuse(|[u]| {
        let near = (1..9).fold(moved(u, -1, -1), |sum, place| sum + moved(u, place / 3 - 1, place % 3 - 1));
        (near.eq(3) | (near.eq(4) & moved(u, 0, 0).eq(1))).cast::<u8>()
    });
    let lives = |u: ArrayView2<u8>| {
        let near: u8 = (0..9).map(|place| u[[place / 3, place % 3]]).sum();
        u8::from((near == 3) | ((near == 4) & (u[[1, 1]] == 1)))
    };
    case.measure("life", || life.call(&cells), |all| collect!(Zip::from(cells.windows((3, 3))), all, lives));

    let periodic = fuse(|[u]| u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u);
    let side = grid.nrows();
    let beside = |k: usize| [if k == 0 { side - 1 } else { k - 1 }, if k + 1 == side { 0 } else { k + 1 }];
    let laplacian = |(i, j), own: &f32| {
        let ([a, b], [c, d]) = (beside(i), beside(j));
        grid[[a, j]] + grid[[b, j]] + grid[[i, c]] + grid[[i, d]] - 4.0 * own
    };
    case.measure("periodic laplacian", || periodic.call(&grid), |all| collect!(Zip::indexed(&grid), all, laplacian));

    const TAPS: [f32; 5] = [0.0625, 0.25, 0.375, 0.25, 0.0625];
    let smooth = fuse(|[x]| {
        let tap = |k: usize| x.slice(1, k as isize..(side + k - 4) as isize, 1) * TAPS[k];
        (1..5).fold(tap(0), |sum, k| sum + tap(k))
    });
    let [a, b, c, d, e] = std::array::from_fn(|k| grid.slice(s![.., k..side + k - 4]));
    let weigh = |a: &f32, b: &f32, c: &f32, d: &f32, e: &f32| TAPS[0] * (a + e) + TAPS[1] * (b + d) + TAPS[2] * c;
    case.measure("smooth", || smooth.call(&grid), |all| collect!(Zip::from(a).and(b).and(c).and(d).and(e), all, weigh));
}

fn resampling(case: &Case) {
    let grid = case.table(case.count.isqrt());
    let [a, b, c, d] = [0, 1, 2, 3].map(|corner| grid.slice(s![corner / 2..;2, corner % 2..;2]));
    let halve = fuse(|[x]| x.reshape(&[grid.nrows() as isize / 2, 2, -1, 2]).mean([1, 3]));
    let plain = |all| collect!(Zip::from(a).and(b).and(c).and(d), all, |a, b, c, d| (a + b + c + d) / 4.0);
    case.measure("halve", || halve.call(&grid), plain);
    let green = fuse(|[b, c]| (b + c) / 2);
    case.measure("mosaic green", || green.call((b, c)), |all| collect!(Zip::from(b).and(c), all, |b, c| (b + c) / 2.0));

    let image = case.table(3).mapv(|x| (x * 255.0) as u8);
    let planes = fuse(|[x]| (x.transpose(0, 1) / 255 - 0.45) / 0.22);
    let plain = |all| collect!(Zip::from(image.t()), all, |&x| (f32::from(x) / 255.0 - 0.45) / 0.22);
    case.measure("to planes", || planes.call(&image), plain);
}

fn pairs(case: &Case) {
    let (wide, side) = (case.table(64), case.count.isqrt());
    let (centres, nearest) = (wide.slice(s![..16, ..]), fuse(|[x, y]| (x.unsqueeze(1) - y).square().sum(2).amin(1)));
    let distance = |x: ArrayView1<f32>, y| Zip::from(x).and(y).fold(0.0, |sum, x, y: &f32| sum + (x - y).powi(2));
    let least = |x: ArrayView1<f32>| centres.rows().into_iter().map(|y| distance(x, y)).fold(f32::INFINITY, f32::min);
    case.measure(
        "nearest centre",
        || nearest.call((&wide, centres)),
        |all| collect!(Zip::from(wide.rows()), all, least),
    );

    let bodies = case.table(3).slice_move(s![..side, ..]);
    let gravity = fuse(|[x]| {
        let gaps = x.unsqueeze(0) - x.unsqueeze(1);
        (gaps * (gaps.square().sum(2) + 0.1).pow(-1.5).unsqueeze(2)).sum(1)
    });
    case.by_rows("gravity", &bodies, gravity, |x| {
        bodies.rows().into_iter().fold([0.0; 3], |sums, y| {
            let gap = [0, 1, 2].map(|k| y[k] - x[k]);
            let square = gap.iter().map(|part| part * part).sum::<f32>() + 0.1;
            [0, 1, 2].map(|k| sums[k] + gap[k] / (square * square.sqrt()))
        })
    });

    // Each box is a corner, a width and a height.
    let boxes = case.table(4).slice_move(s![..side, ..]);
    let overlaps = fuse(|[boxes]| {
        let [a, b] = [1, 0].map(|dim| columns::<4>(boxes).map(|column| column.unsqueeze(dim)));
        let side = |k: usize| ((a[k] + a[k + 2]).minimum(b[k] + b[k + 2]) - a[k].maximum(b[k])).relu();
        side(0) * side(1) / (a[2] * a[3] + b[2] * b[3] - side(0) * side(1))
    });
    let overlap = |a: &[f32; 4], b: &[f32; 4]| {
        let side = |k: usize| ((a[k] + a[k + 2]).min(b[k] + b[k + 2]) - a[k].max(b[k])).max(0.0);
        side(0) * side(1) / (a[2] * a[3] + b[2] * b[3] - side(0) * side(1))
    };
    let plain = |all| {
        let list = boxes.map_axis(Axis(1), |fields| [0, 1, 2, 3].map(|k| fields[k]));
        let each = list.broadcast((side, side)).unwrap();
        collect!(Zip::from(each.t()).and(each), all, overlap)
    };
    case.measure("overlaps", || overlaps.call(&boxes), plain);
}
