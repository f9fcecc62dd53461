/* Rust's standard library gets random bytes from ProcessPrng in bcryptprimitives.dll. Windows 10
 * has that DLL and Wine 8 does not, so the tests build this one in order to import obstore. */

#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE out, SIZE_T count) {
    return count <= MAXDWORD && RtlGenRandom(out, (ULONG)count);
}
