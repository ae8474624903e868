//! The vector instructions that exist for both lane widths.

use iced_x86::Code;

/// For AVX-512 on 32- and 64-bit lanes, then for AVX2. `INVALID` marks one that legalization has replaced.
pub type Opcodes = [Code; 4];

macro_rules! opcodes {
    ($($name:ident: $($code:ident)*;)*) => {$(
        pub const $name: Opcodes = [$(Code::$code),*];
    )*};
}

opcodes! {
    FLOAT_ADD: EVEX_Vaddps_zmm_k1z_zmm_zmmm512b32_er EVEX_Vaddpd_zmm_k1z_zmm_zmmm512b64_er
        VEX_Vaddps_ymm_ymm_ymmm256 VEX_Vaddpd_ymm_ymm_ymmm256;
    FLOAT_SUB: EVEX_Vsubps_zmm_k1z_zmm_zmmm512b32_er EVEX_Vsubpd_zmm_k1z_zmm_zmmm512b64_er
        VEX_Vsubps_ymm_ymm_ymmm256 VEX_Vsubpd_ymm_ymm_ymmm256;
    FLOAT_MUL: EVEX_Vmulps_zmm_k1z_zmm_zmmm512b32_er EVEX_Vmulpd_zmm_k1z_zmm_zmmm512b64_er
        VEX_Vmulps_ymm_ymm_ymmm256 VEX_Vmulpd_ymm_ymm_ymmm256;
    FLOAT_DIV: EVEX_Vdivps_zmm_k1z_zmm_zmmm512b32_er EVEX_Vdivpd_zmm_k1z_zmm_zmmm512b64_er
        VEX_Vdivps_ymm_ymm_ymmm256 VEX_Vdivpd_ymm_ymm_ymmm256;
    LESSER: EVEX_Vminps_zmm_k1z_zmm_zmmm512b32_sae EVEX_Vminpd_zmm_k1z_zmm_zmmm512b64_sae
        VEX_Vminps_ymm_ymm_ymmm256 VEX_Vminpd_ymm_ymm_ymmm256;
    GREATER: EVEX_Vmaxps_zmm_k1z_zmm_zmmm512b32_sae EVEX_Vmaxpd_zmm_k1z_zmm_zmmm512b64_sae
        VEX_Vmaxps_ymm_ymm_ymmm256 VEX_Vmaxpd_ymm_ymm_ymmm256;
    SCALE: EVEX_Vscalefps_zmm_k1z_zmm_zmmm512b32_er EVEX_Vscalefpd_zmm_k1z_zmm_zmmm512b64_er INVALID INVALID;
    SQRT: EVEX_Vsqrtps_zmm_k1z_zmmm512b32_er EVEX_Vsqrtpd_zmm_k1z_zmmm512b64_er
        VEX_Vsqrtps_ymm_ymmm256 VEX_Vsqrtpd_ymm_ymmm256;
    FMA_132: EVEX_Vfmadd132ps_zmm_k1z_zmm_zmmm512b32_er EVEX_Vfmadd132pd_zmm_k1z_zmm_zmmm512b64_er
        VEX_Vfmadd132ps_ymm_ymm_ymmm256 VEX_Vfmadd132pd_ymm_ymm_ymmm256;
    FMA_213: EVEX_Vfmadd213ps_zmm_k1z_zmm_zmmm512b32_er EVEX_Vfmadd213pd_zmm_k1z_zmm_zmmm512b64_er
        VEX_Vfmadd213ps_ymm_ymm_ymmm256 VEX_Vfmadd213pd_ymm_ymm_ymmm256;
    FMA_231: EVEX_Vfmadd231ps_zmm_k1z_zmm_zmmm512b32_er EVEX_Vfmadd231pd_zmm_k1z_zmm_zmmm512b64_er
        VEX_Vfmadd231ps_ymm_ymm_ymmm256 VEX_Vfmadd231pd_ymm_ymm_ymmm256;
    FLOAT_COMPARE: EVEX_Vcmpps_kr_k1_zmm_zmmm512b32_imm8_sae EVEX_Vcmppd_kr_k1_zmm_zmmm512b64_imm8_sae
        VEX_Vcmpps_ymm_ymm_ymmm256_imm8 VEX_Vcmppd_ymm_ymm_ymmm256_imm8;

    ADD: EVEX_Vpaddd_zmm_k1z_zmm_zmmm512b32 EVEX_Vpaddq_zmm_k1z_zmm_zmmm512b64
        VEX_Vpaddd_ymm_ymm_ymmm256 VEX_Vpaddq_ymm_ymm_ymmm256;
    SUB: EVEX_Vpsubd_zmm_k1z_zmm_zmmm512b32 EVEX_Vpsubq_zmm_k1z_zmm_zmmm512b64
        VEX_Vpsubd_ymm_ymm_ymmm256 VEX_Vpsubq_ymm_ymm_ymmm256;
    MUL: EVEX_Vpmulld_zmm_k1z_zmm_zmmm512b32 EVEX_Vpmullq_zmm_k1z_zmm_zmmm512b64
        VEX_Vpmulld_ymm_ymm_ymmm256 INVALID;
    MUL_LOW_HALVES: INVALID EVEX_Vpmuludq_zmm_k1z_zmm_zmmm512b64 INVALID VEX_Vpmuludq_ymm_ymm_ymmm256;
    MIN: EVEX_Vpminsd_zmm_k1z_zmm_zmmm512b32 EVEX_Vpminsq_zmm_k1z_zmm_zmmm512b64
        VEX_Vpminsd_ymm_ymm_ymmm256 INVALID;
    MAX: EVEX_Vpmaxsd_zmm_k1z_zmm_zmmm512b32 EVEX_Vpmaxsq_zmm_k1z_zmm_zmmm512b64
        VEX_Vpmaxsd_ymm_ymm_ymmm256 INVALID;
    ABS: EVEX_Vpabsd_zmm_k1z_zmmm512b32 EVEX_Vpabsq_zmm_k1z_zmmm512b64 VEX_Vpabsd_ymm_ymmm256 INVALID;
    AND: EVEX_Vpandd_zmm_k1z_zmm_zmmm512b32 EVEX_Vpandq_zmm_k1z_zmm_zmmm512b64
        VEX_Vpand_ymm_ymm_ymmm256 VEX_Vpand_ymm_ymm_ymmm256;
    OR: EVEX_Vpord_zmm_k1z_zmm_zmmm512b32 EVEX_Vporq_zmm_k1z_zmm_zmmm512b64
        VEX_Vpor_ymm_ymm_ymmm256 VEX_Vpor_ymm_ymm_ymmm256;
    XOR: EVEX_Vpxord_zmm_k1z_zmm_zmmm512b32 EVEX_Vpxorq_zmm_k1z_zmm_zmmm512b64
        VEX_Vpxor_ymm_ymm_ymmm256 VEX_Vpxor_ymm_ymm_ymmm256;
    LEFT: EVEX_Vpsllvd_zmm_k1z_zmm_zmmm512b32 EVEX_Vpsllvq_zmm_k1z_zmm_zmmm512b64
        VEX_Vpsllvd_ymm_ymm_ymmm256 VEX_Vpsllvq_ymm_ymm_ymmm256;
    RIGHT: EVEX_Vpsrlvd_zmm_k1z_zmm_zmmm512b32 EVEX_Vpsrlvq_zmm_k1z_zmm_zmmm512b64
        VEX_Vpsrlvd_ymm_ymm_ymmm256 VEX_Vpsrlvq_ymm_ymm_ymmm256;
    SIGNED_RIGHT: EVEX_Vpsravd_zmm_k1z_zmm_zmmm512b32 EVEX_Vpsravq_zmm_k1z_zmm_zmmm512b64
        VEX_Vpsravd_ymm_ymm_ymmm256 INVALID;
    SIGNED_RIGHT_BY: EVEX_Vpsrad_zmm_k1z_zmmm512b32_imm8 EVEX_Vpsraq_zmm_k1z_zmmm512b64_imm8
        VEX_Vpsrad_ymm_ymm_imm8 INVALID;
    ROUND: EVEX_Vrndscaleps_zmm_k1z_zmmm512b32_imm8_sae EVEX_Vrndscalepd_zmm_k1z_zmmm512b64_imm8_sae
        VEX_Vroundps_ymm_ymmm256_imm8 VEX_Vroundpd_ymm_ymmm256_imm8;
    PERMUTE_TWO: EVEX_Vpermt2d_zmm_k1z_zmm_zmmm512b32 EVEX_Vpermt2q_zmm_k1z_zmm_zmmm512b64 INVALID INVALID;
    UNPACK_LOW: INVALID INVALID VEX_Vpunpckldq_ymm_ymm_ymmm256 VEX_Vpunpcklqdq_ymm_ymm_ymmm256;
    UNPACK_HIGH: INVALID INVALID VEX_Vpunpckhdq_ymm_ymm_ymmm256 VEX_Vpunpckhqdq_ymm_ymm_ymmm256;
    LEFT_BY: EVEX_Vpslld_zmm_k1z_zmmm512b32_imm8 EVEX_Vpsllq_zmm_k1z_zmmm512b64_imm8
        VEX_Vpslld_ymm_ymm_imm8 VEX_Vpsllq_ymm_ymm_imm8;
    RIGHT_BY: EVEX_Vpsrld_zmm_k1z_zmmm512b32_imm8 EVEX_Vpsrlq_zmm_k1z_zmmm512b64_imm8
        VEX_Vpsrld_ymm_ymm_imm8 VEX_Vpsrlq_ymm_ymm_imm8;
    COMPARE: EVEX_Vpcmpd_kr_k1_zmm_zmmm512b32_imm8 EVEX_Vpcmpq_kr_k1_zmm_zmmm512b64_imm8 INVALID INVALID;
    IS_EQUAL: INVALID INVALID VEX_Vpcmpeqd_ymm_ymm_ymmm256 VEX_Vpcmpeqq_ymm_ymm_ymmm256;
    IS_GREATER: INVALID INVALID VEX_Vpcmpgtd_ymm_ymm_ymmm256 VEX_Vpcmpgtq_ymm_ymm_ymmm256;

    BLEND: EVEX_Vblendmps_zmm_k1z_zmm_zmmm512b32 EVEX_Vblendmpd_zmm_k1z_zmm_zmmm512b64
        VEX_Vblendvps_ymm_ymm_ymmm256_ymm VEX_Vblendvpd_ymm_ymm_ymmm256_ymm;
    BROADCAST: EVEX_Vpbroadcastd_zmm_k1z_xmmm32 EVEX_Vpbroadcastq_zmm_k1z_xmmm64
        VEX_Vpbroadcastd_ymm_xmmm32 VEX_Vpbroadcastq_ymm_xmmm64;
    FROM_GENERAL: EVEX_Vpbroadcastd_zmm_k1z_r32 EVEX_Vpbroadcastq_zmm_k1z_r64 VEX_Vmovd_xmm_rm32 VEX_Vmovq_xmm_rm64;
    TO_GENERAL: EVEX_Vmovd_rm32_xmm EVEX_Vmovq_rm64_xmm VEX_Vmovd_rm32_xmm VEX_Vmovq_rm64_xmm;
    LOAD: EVEX_Vmovups_zmm_k1z_zmmm512 EVEX_Vmovupd_zmm_k1z_zmmm512 VEX_Vmovups_ymm_ymmm256 VEX_Vmovupd_ymm_ymmm256;
    STORE: EVEX_Vmovups_zmmm512_k1z_zmm EVEX_Vmovupd_zmmm512_k1z_zmm VEX_Vmovups_ymmm256_ymm VEX_Vmovupd_ymmm256_ymm;
    MASKED_LOAD: INVALID INVALID VEX_Vpmaskmovd_ymm_ymm_m256 VEX_Vpmaskmovq_ymm_ymm_m256;
    MASKED_STORE: INVALID INVALID VEX_Vpmaskmovd_m256_ymm_ymm VEX_Vpmaskmovq_m256_ymm_ymm;
}
